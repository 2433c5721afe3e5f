//! Driving IBS.

use super::Pmu;
use crate::activity::Activity;
use crate::cpu::{Branch, BranchKind, Counts, Guest};
use crate::uarch::{DataSide, FetchSide, Served};

impl Pmu {
    /// Whether IBS has taken a sample since the last call. Deliver that before the next
    /// instruction, through the first of the local APIC's extended LVT entries, at offset 0x500.
    #[inline]
    pub fn take_ibs_interrupt(&mut self) -> bool {
        std::mem::take(&mut self.ibs_interrupt)
    }

    /// The instruction cache lags until the next branch. This brings it up to date for the fetch that
    /// is to be sampled, and for the one before.
    pub(super) fn fetch_up_to(&mut self, rings: &[Counts; 2], ip: u64) {
        let fetches = rings[0].instructions + rings[1].instructions;
        let is_near = self.ibs.until_fetch().is_some_and(|left| fetches + 1 >= left);
        if fetches == 0 || !is_near || self.ibs.branch_at(ip).is_some() {
            return;
        }
        let (user, kind) = (rings[1].instructions != 0, BranchKind::Conditional);
        let (from_user, to_user) = (user, user);
        let end =
            Branch { from: ip, to: ip, tsc: 0, kind, taken: false, length: 1, from_user, to_user };
        let fetch_side =
            self.fetch_side.get_or_insert_with(|| FetchSide::new(self.config.caches()));
        fetch_side.fetch_through(&end, &mut self.tallies[usize::from(user)]);
    }

    pub(super) fn count_ibs(&mut self, last: Option<[Served; 2]>, ip: u64, guest: &mut impl Guest) {
        let Some(spec) = self.config.ibs() else { return };
        let last = last.or(self.data_side.as_ref().map(DataSide::mark));
        let samples = [
            self.ibs.count_fetches(&self.tallies, ip, guest).then_some(Activity::IbsFetch(ip)),
            self.ibs.count_ops(spec, &self.tallies, ip, last, guest).then_some(Activity::IbsOp(ip)),
        ];
        self.ibs.last_branch = None;
        for sample in samples.into_iter().flatten() {
            self.log.note(sample);
            self.ibs_interrupt = true;
            self.refresh();
        }
    }
}
