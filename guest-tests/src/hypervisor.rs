//! A host that has both KVM and a PMU: Linux under `vmm --nested`.

use std::ffi::OsString;

use crate::{Kernel, Launcher, Output, Program, Result, Vmm, files};

#[derive(Clone, Copy)]
pub struct Hypervisor {
    pub model: &'static str,
    pub kernel: Kernel,
    /// More options of the vmm that is the host.
    pub options: &'static str,
    /// A shell script that runs the command as `"$@"`, with busybox as `$BUSYBOX`.
    pub wrapper: &'static str,
}

impl Hypervisor {
    /// One for each vendor.
    pub const BOTH: [Self; 2] = [Self::new("skylake"), Self::new("zen2")];

    pub const fn new(model: &'static str) -> Self {
        Self { model, kernel: Kernel::V6_12, options: "", wrapper: r#""$@""# }
    }

    /// The machine, for more options and then for [`Self::run`].
    pub fn machine(&self) -> Result<Vmm> {
        let vmm = Vmm::linux(self.kernel)?.file("--modules", self.kernel.modules()?);
        Ok(vmm.options("--nested --memory 2G --cpu").options(self.model).options(self.options))
    }

    /// Loads KVM there, and runs a command.
    pub fn run(&self, machine: Vmm, command: impl IntoIterator<Item = OsString>) -> Result<Output> {
        let busybox = Program::busybox()?;
        let module = if self.model.starts_with("zen") { "kvm-amd" } else { "kvm-intel" };
        let script = format!("BUSYBOX={busybox}; modprobe {module} || exit\n{}", self.wrapper);
        machine.file("--", busybox.0).args(["sh", "-c", &script, "sh"]).args(command).run()
    }

    /// [`Launcher::launch`], on a machine that has been given more options.
    pub fn launch_on(&self, machine: Vmm, vmm: &Vmm) -> Result<Output> {
        let program = files::vmm()?;
        let files = vmm.files.iter().chain([&program]);
        let machine = files.fold(machine, |machine, file| machine.file("--with", file));
        let machine = vmm
            .environment
            .iter()
            .fold(machine, |machine, (name, value)| machine.env(name, value).args(["--env", name]));
        self.run(machine, [program.into()].into_iter().chain(vmm.arguments.iter().cloned()))
    }
}

impl Launcher for Hypervisor {
    fn launch(&self, vmm: &Vmm) -> Result<Output> {
        self.launch_on(self.machine()?, vmm)
    }
}
