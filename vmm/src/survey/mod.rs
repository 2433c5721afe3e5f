//! What this host offers: the choice of an engine, and `vmm probe`.

mod trial;

use std::fmt;

use x86::Features;

use crate::engine::counters::Obstacle;
use crate::engine::kvm::{Error, Host, Support};
use crate::engine::{self, Engine, isa};
use trial::Flaw;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    Auto,
    Kvm,
    Soft,
}

pub fn choose(choice: Choice) -> Result<Engine, engine::Error> {
    if !is_x86_feature_detected!("sse4.2") || !is_x86_feature_detected!("popcnt") {
        return Err(engine::Error::OldProcessor);
    }
    Ok(match choice {
        Choice::Kvm => {
            let (host, verdict) = Survey::of_host().0?;
            if let Err(flaw) = verdict {
                log::warn!("on this host's KVM {flaw}; --engine soft needs no KVM");
            }
            Engine::Kvm(host)
        }
        Choice::Auto if Support::of_host().module.is_some() => match Survey::of_host().0 {
            Ok((host, Ok(()))) => Engine::Kvm(host),
            _ => Engine::Soft,
        },
        Choice::Auto | Choice::Soft => Engine::Soft,
    })
}

pub struct Survey(Result<(Host, Result<(), Flaw>), Error>);

impl Survey {
    pub fn of_host() -> Self {
        Self(Host::probe().map(|mut host| {
            let verdict = trial::prove(&mut host);
            (host, verdict)
        }))
    }
}

impl fmt::Display for Survey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut line = |label: &str, text: &str| writeln!(f, "{label:16}{text}");
        let host = match &self.0 {
            Ok((host, Ok(()))) => Ok(host),
            Ok((_, Err(flaw))) => Err(flaw.to_string()),
            Err(error) => Err(error.to_string()),
        };
        let host = match host {
            Ok(host) => host,
            Err(reason) => {
                line("KVM", &format!("unusable: {reason}"))?;
                return line("auto picks", "soft, which has the whole PMU and is only slower");
            }
        };
        line("KVM", &kvm(host))?;
        line("tried", "timers, NMIs, RDPMC, a move there and back, and a PMI from each source")?;
        if !host.tsc_deadline {
            line("worked round", "KVM drops TSC deadlines, so guests get the other timer modes")?;
        }
        if host.loses_xsetbv {
            line("worked round", "KVM does not see XSETBV, so guests on it have AVX always on")?;
        }
        let lacking = isa::OF_ANY_MODEL.without(host.features);
        if lacking != Features::default() {
            line("instructions", &format!("guests on KVM go without {}", isa::names(lacking)))?;
        }
        line("TSC", &format!("{} MHz", host.rate.hz / 1_000_000))?;
        line("host counters", &counters(host))?;
        let clock =
            if host.backing.task_clock { "the host's task clock" } else { "the machine clock" };
        line(
            "without them",
            &format!("cycles in all rings come from {clock}; the rest needs the software CPU"),
        )?;
        line(
            "CPU flaws",
            "a guest on KVM guards against those of its --cpu model, which may not be this host's",
        )?;
        line("auto picks", if host.support.module.is_some() { "kvm" } else { "soft" })?;
        advice(host).map_or(Ok(()), |advice| line("to improve", advice))
    }
}

fn kvm(host: &Host) -> String {
    let paging = if host.support.shadow_mmu { "a shadow MMU" } else { "two-dimensional paging" };
    match host.support.module {
        Some(module) => format!("works, hardware-assisted by {module}, with {paging}"),
        None => "works, but with neither kvm_intel nor kvm_amd it may be very slow".into(),
    }
}

fn counters(Host { backing, obstacle, .. }: &Host) -> String {
    if let Some(obstacle) = obstacle {
        return format!("none: {obstacle}");
    }
    let events: Vec<_> = backing.hardware.iter().map(|(quantity, _)| quantity.name()).collect();
    let rings = if backing.kernel_mode { "in all rings" } else { "in user mode only" };
    format!("{}, {rings}", events.join(", "))
}

fn advice(host: &Host) -> Option<&'static str> {
    if host.support.module.is_none() {
        return Some("use a host with VMX or SVM, or turn on nested virtualization for this one");
    }
    match host.obstacle {
        Some(Obstacle::Forbidden) | None if !host.backing.kernel_mode => {
            Some("run `sysctl kernel.perf_event_paranoid=1`, or give vmm CAP_PERFMON")
        }
        Some(Obstacle::NoPmu) => Some("a host with a PMU would count on KVM, at native speed"),
        _ => None,
    }
}
