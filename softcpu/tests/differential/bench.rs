//! The processors that run each case, and what they must agree on.

use softcpu::{AccessKind, BranchKind, Limits, Translation};

use crate::case::Case;
use crate::host::Host;
use crate::soft::{Report, Soft};
use crate::undefined;

pub struct Bench<'a> {
    /// None if it lacks the instructions.
    host: Option<&'a mut Host>,
    /// The reference, which is compared with the host.
    interpreter: Soft,
    /// Other ways of running softcpu. Nothing is excused between them and the reference.
    variants: Vec<(&'static str, Soft)>,
}

impl<'a> Bench<'a> {
    pub fn new(host: Option<&'a mut Host>) -> Self {
        let soft = |translation, traced| {
            let mut soft = Soft::new(true);
            soft.cpu.set_translation(translation).unwrap();
            soft.limits = Limits { trace_branches: traced, trace_accesses: traced, ..soft.limits };
            soft
        };
        let variants = vec![
            ("traced", soft(Translation::Off, true)),
            ("translated", soft(Translation::Eager, false)),
            ("translated and traced", soft(Translation::Eager, true)),
        ];
        Self { interpreter: soft(Translation::Off, false), variants, host }
    }

    /// The instructions that have run in translated code, in the translated variant with fewest.
    pub fn translated(&self) -> u64 {
        let variants = self.variants.iter().filter(|(name, _)| name.starts_with("translated"));
        variants.map(|(_, soft)| soft.cpu.statistics().translated).min().unwrap()
    }

    pub fn compare(&mut self, case: &Case) -> Result<(), String> {
        let run = |soft: &mut Soft| soft.run(case).map_err(|exit| format!("  ! {exit:x?}\n"));
        let reference = run(&mut self.interpreter)?;
        if let Some(host) = &mut self.host {
            let mut expected = host.run(case)?;
            undefined::reconcile(case, &mut expected, &reference.outcome);
            if expected != reference.outcome {
                let differences = expected.differences(&reference.outcome);
                return Err(format!("  the host against the interpreter:\n{differences}"));
            }
        }
        for (name, variant) in &mut self.variants {
            let report = run(variant)?;
            if (&report.outcome, report.retired) != (&reference.outcome, reference.retired) {
                let differences = report.outcome.differences(&reference.outcome);
                let counts = format!("{:?} against {:?}", report.retired, reference.retired);
                return Err(format!(
                    "  {name} against the interpreter:\n{differences}  {counts}\n"
                ));
            }
            check_trace(case, &variant.limits, &report)?;
        }
        Ok(())
    }
}

/// Each load, store and branch that is counted has one record, and no other has.
fn check_trace(case: &Case, limits: &Limits, report: &Report) -> Result<(), String> {
    let Report { trace, retired, outcome } = report;
    let accesses = |kind| trace.accesses.iter().filter(|one| one.first && one.kind == kind).count();
    let branches = trace.branches.iter().filter(|one| one.kind != BranchKind::Interrupt).count();
    let user = retired.rings[1];
    // A string instruction that stops half way has accessed memory, and has not retired.
    let unfinished = case.repeat_counter().is_some() && outcome.context.rip == case.context.rip;
    let accesses = [AccessKind::Load, AccessKind::Store].map(|kind| accesses(kind) as u64);
    if limits.trace_accesses && !unfinished && accesses != [user.loads, user.stores]
        || limits.trace_branches && branches as u64 != user.branches
    {
        return Err(format!("  ! {user:?} against {trace:x?}\n"));
    }
    Ok(())
}
