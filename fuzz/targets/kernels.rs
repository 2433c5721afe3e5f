//! The kernel loaders, given the tests' small kernels with damage at each layer of packing.

#![no_main]

#[allow(dead_code)]
#[path = "../../vmm/tests/input/images.rs"]
mod images;

use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use arbitrary::Arbitrary;
use fuzz::Number;
use libfuzzer_sys::fuzz_target;
use tempfile::NamedTempFile;
use vm_memory::{Bytes, GuestAddress};
use vmm::boot::{self, Parameters};
use vmm::layout::{ACPI_TABLES, BOOT_INFO, GIB, MIB};
use vmm::memory::Ram;
use zerocopy::IntoBytes;

/// Where a bzImage's setup header begins.
const SETUP_HEADER: usize = 0x1F1;
/// Of `boot_params`.
const RAMDISK_IMAGE: u64 = 0x218;

/// A short vmlinux of two segments.
static VMLINUX: LazyLock<Vec<u8>> = LazyLock::new(|| {
    const E_PHNUM: usize = 56;
    // The first segment's contents follow its program header, and so serve as the second's.
    let second: [u64; 7] = [1, 300, 0, 17 * MIB, 200, 4096, 1];
    images::patched(images::vmlinux(second.as_bytes())[..600].into(), E_PHNUM, &[2])
});
static PAYLOADS: LazyLock<[Vec<u8>; 4]> = LazyLock::new(|| images::payloads(&VMLINUX));
static FILE: LazyLock<NamedTempFile> = LazyLock::new(|| NamedTempFile::new().unwrap());

#[derive(Arbitrary, Debug)]
struct Input<'a> {
    memory: Memory,
    initrd: Option<u16>,
    command_line: Option<u16>,
    kernel: Kernel<'a>,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
#[repr(u64)]
enum Memory {
    Usual = 512 * MIB,
    Least = 2 * MIB,
    Tight = 33 * MIB,
    AboveTheHole = 5 * GIB,
}

#[derive(Arbitrary, Debug)]
enum Kernel<'a> {
    Multiboot(Edits<'a>),
    MultibootElf(Edits<'a>),
    Vmlinux(Edits<'a>),
    LongVmlinux(Edits<'a>),
    BzImage { signed: bool, payload: Payload<'a>, header: Edits<'a> },
    Compressed(Payload<'a>),
}

#[derive(Arbitrary, Debug)]
enum Payload<'a> {
    EditedBeforePacking(Edits<'a>),
    EditedAfterPacking(u8, Edits<'a>),
    /// The first few bytes of a sound payload, and then anything.
    Continued(u8, u8, &'a [u8]),
}

#[derive(Arbitrary, Debug)]
struct Edits<'a>(Vec<Edit<'a>>);

#[derive(Arbitrary, Debug)]
enum Edit<'a> {
    Field { at: u8, size: u8, value: Number },
    Bytes(u16, &'a [u8]),
    Insert(u16, &'a [u8]),
    Cut(u16),
}

impl Edits<'_> {
    /// Offsets count from `start`.
    fn apply(&self, mut file: Vec<u8>, start: usize) -> Vec<u8> {
        for edit in &self.0 {
            let length = file.len();
            let place = |at: u16| (start + usize::from(at)) % (length + 1);
            let mut overwrite = |at, bytes: &[u8]| {
                file[at..].iter_mut().zip(bytes).for_each(|(old, new)| *old = *new);
            };
            match *edit {
                Edit::Field { at, size, value } => {
                    overwrite(place(at.into()), &value.get().to_le_bytes()[..1 << (size % 4)]);
                }
                Edit::Bytes(at, bytes) => overwrite(place(at), bytes),
                Edit::Insert(at, bytes) => {
                    drop(file.splice(place(at)..place(at), bytes.iter().copied()));
                }
                Edit::Cut(at) => file.truncate(place(at)),
            }
        }
        file
    }
}

impl Payload<'_> {
    fn bytes(&self) -> Vec<u8> {
        let sound = |number: &u8| &PAYLOADS[usize::from(*number) % PAYLOADS.len()];
        match self {
            Self::EditedBeforePacking(edits) => images::gzip(&edits.apply(VMLINUX.clone(), 0)),
            Self::EditedAfterPacking(number, edits) => edits.apply(sound(number).clone(), 0),
            Self::Continued(number, kept, rest) => {
                [&sound(number)[..usize::from(kept % 32)], rest].concat()
            }
        }
    }
}

impl Kernel<'_> {
    fn bytes(&self) -> Vec<u8> {
        static LONG: LazyLock<Vec<u8>> = LazyLock::new(|| images::vmlinux(images::EXIT));
        match self {
            Self::Multiboot(edits) => edits.apply(images::multiboot(images::EXIT), 0),
            Self::MultibootElf(edits) => edits.apply(images::multiboot_elf(images::EXIT), 0),
            Self::Vmlinux(edits) => edits.apply(VMLINUX.clone(), 0),
            Self::LongVmlinux(edits) => edits.apply(LONG.clone(), 0),
            Self::BzImage { signed, payload, header } => {
                let image = images::bzimage(images::EXIT, &payload.bytes());
                let image = images::patched(image, 0, if *signed { b"MZ" } else { b"" });
                header.apply(image, SETUP_HEADER)
            }
            Self::Compressed(payload) => payload.bytes(),
        }
    }
}

fn load(input: &Input) -> Result<(), boot::Error> {
    let bytes = input.kernel.bytes();
    FILE.as_file().write_all_at(&bytes, 0).unwrap();
    FILE.as_file().set_len(bytes.len() as u64).unwrap();
    let kernel = boot::Kernel::open(FILE.path())?;
    let is_linux = kernel.is_linux();
    let initrd = input.initrd.map(|size| vec![0xA5; usize::from(size) + 1]);
    let parameters = Parameters {
        cpus: 1,
        initrd: initrd.as_deref(),
        linux_arguments: "console=ttyS0",
        append: &"x".repeat(input.command_line.unwrap_or(0).into()),
        entropy: Default::default(),
    };
    let ram = Ram::new(input.memory as u64).unwrap();
    kernel.load(&ram, &parameters)?;

    let memory = ram.memory();
    let signature: [u8; 8] = memory.read_obj(GuestAddress(ACPI_TABLES)).unwrap();
    assert_eq!(&signature, b"RSD PTR ", "the kernel lies over the firmware");
    if let Some(initrd) = initrd.filter(|_| is_linux) {
        let address: u32 = memory.read_obj(GuestAddress(BOOT_INFO + RAMDISK_IMAGE)).unwrap();
        let mut found = vec![0; initrd.len()];
        memory.read_slice(&mut found, GuestAddress(address.into())).unwrap();
        assert!(found == initrd, "the initrd is not where the kernel will look");
    }
    Ok(())
}

fuzz_target!(
    init: {
        // SAFETY: the call takes no pointer. Clearing huge pages would take most of the time.
        unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1_u64, 0_u64, 0_u64, 0_u64) };
    },
    |input: Input| {
        if let Err(error) = load(&input) {
            assert!(error.to_string().contains(FILE.path().to_str().unwrap()), "{error}");
        }
    }
);
