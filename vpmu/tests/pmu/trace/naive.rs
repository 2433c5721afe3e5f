//! Random programs, whose packets must be those that each instruction gives when taken alone.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::*;

const FILTERED: [u64; 2] = [0x1000, 0x2_0000];
const SPACES: [u64; 2] = [0x5000, 0x9000];

#[derive(Clone, Debug)]
pub struct Case {
    control: u64,
    has_legs: bool,
    /// A counter with this period cuts the runs short.
    period: u64,
    /// With no addresses of their own yet. A return with no target goes back to its call.
    lap: Vec<Instruction>,
    laps: usize,
}

fn instruction() -> impl Strategy<Value = Instruction> {
    let to = || prop_oneof![4 => 0x1000_u64..0x3_0000, 1 => any::<i64>().prop_map(|to| (to >> 16) as u64)];
    let transfer =
        |(kind, to, to_user)| Instruction { branch: Some(Transfer { kind, to, to_user }), ..NOP };
    let near = [Conditional, Conditional, Jump, IndirectJump, Call, Call, IndirectCall, Return];
    let instruction = prop_oneof![
        4 => Just(NOP),
        16 => (select(near.to_vec()), to().prop_map(Some), Just(true)).prop_map(transfer),
        12 => (select(&[Conditional, Return][..]), Just(None), Just(true)).prop_map(transfer),
        1 => (select(&[Far, Interrupt][..]), to().prop_map(Some), any::<bool>()).prop_map(transfer),
        1 => select(&SPACES[..]).prop_map(move_to_cr3),
        1 => any::<u64>().prop_map(|payload| with_effect(Effect::Ptwrite64(payload))),
    ];
    (instruction, 1_u64..40).prop_map(|(instruction, cycles)| Instruction { cycles, ..instruction })
}

pub fn case() -> impl Strategy<Value = Case> {
    let control = any::<[u64; 3]>().prop_map(|[a, b, c]| {
        let often = (a | b) & (KERNEL_ON | USER_ON | PTW_EN | MTC_EN | TSC_EN);
        BRANCH_EN | often | a & c & (CYC_EN | CR3_FILTER | DIS_RETC | FUP_ON_PTW | FILTER_0)
    });
    (control, any::<bool>(), 1_u64..3000, vec(instruction(), 1..60), 1_usize..100).prop_map(
        |(control, has_legs, period, lap, laps)| Case { control, has_legs, period, lap, laps },
    )
}

/// What a decoder expects next.
#[derive(Debug)]
enum Need {
    Exactly(Packet),
    /// Nothing, but it notes this return address.
    Call(u64),
    /// A TIP, or an outcome if it has seen the call.
    Return(u64),
    /// A TIP.PGD, with this address or none.
    Leave(u64),
}

impl Case {
    /// Each instruction is where the last one led.
    fn program(&self) -> Vec<Instruction> {
        let (mut ip, mut user, mut calls) = (NOP.ip, true, Vec::new());
        let place = |mut it: Instruction| {
            (it.ip, it.user) = (ip, user);
            ip = ip.wrapping_add(LENGTH.into());
            it.effect = it.effect.filter(|&effect| effect != Effect::MoveToCr3 || !user);
            if let Some(Transfer { kind, to, to_user }) = &mut it.branch {
                match kind {
                    Call | IndirectCall => calls.push(ip),
                    Return => *to = to.or(calls.pop()).or(Some(NOP.ip)),
                    Far | Interrupt => user = *to_user,
                    _ => {}
                }
                (ip, *to_user) = (to.unwrap_or(ip), user);
            }
            it
        };
        self.lap.repeat(self.laps).into_iter().map(place).collect()
    }

    fn needs(&self, program: &[Instruction]) -> Vec<Need> {
        let has = |bit| self.control & bit != 0;
        let in_context = |user, cr3| {
            has(if user { USER_ON } else { KERNEL_ON }) && (!has(CR3_FILTER) || cr3 == SPACES[0])
        };
        let in_range = |ip| !has(FILTER_0) || (FILTERED[0]..=FILTERED[1]).contains(&ip);
        let (mut cr3, mut is_on) = (SPACES[0], in_context(true, SPACES[0]));
        let mut needs = Vec::from_iter(is_on.then_some(Need::Exactly(Pge(NOP.ip))));
        for &Instruction { ip, user, branch, effect, cr3: moved, .. } in program {
            let next = ip.wrapping_add(LENGTH.into());
            let mut need = |packet| needs.push(Need::Exactly(packet));
            let Transfer { kind, to, to_user } = match (branch, effect) {
                (Some(transfer), _) => transfer,
                (_, Some(Effect::MoveToCr3)) => {
                    cr3 = moved;
                    in_context(false, cr3).then(|| need(Pip(cr3)));
                    Transfer { kind: Jump, to: Some(next), to_user: user }
                }
                (_, Some(Effect::Ptwrite64(payload))) if is_on && has(PTW_EN) => {
                    need(Ptw(payload, 8));
                    has(FUP_ON_PTW).then(|| need(Fup(ip)));
                    continue;
                }
                _ => continue,
            };
            let was_on = is_on;
            is_on = to.map_or(is_on, |to| in_context(to_user, cr3) && in_range(to));
            (was_on && kind == Interrupt).then(|| need(Fup(ip)));
            let target = to.unwrap_or(next);
            if was_on && (kind == IndirectCall || kind == Call && target != next) {
                needs.push(Need::Call(next));
            }
            needs.extend(match (was_on, is_on, kind) {
                (false, false, _) | (true, true, Jump | Call) => None,
                (false, true, _) => Some(Need::Exactly(Pge(target))),
                (true, false, _) => Some(Need::Leave(target)),
                (true, true, Conditional) => Some(Need::Exactly(Taken(to.is_some()))),
                (true, true, Return) if !has(DIS_RETC) => Some(Need::Return(target)),
                (true, true, _) => Some(Need::Exactly(Tip(target))),
            });
        }
        needs
    }

    pub fn check(&self) {
        let (program, mut rig) = (self.program(), with_a_range());
        (rig.has_legs, rig.machine.context.cr3) = (self.has_legs, SPACES[0]);
        rig.write(RTIT_CR3_MATCH, SPACES[0]);
        set_range(&mut rig, 0, FILTERED);
        rig.select(0, ON | 0x3C);
        rig.write(RTIT_CTL, TRACE_EN | self.control);
        for part in program.chunks(500) {
            rig.write(A_PMC0, (1 << 48) - self.period);
            rig.run(part.iter().copied());
        }
        let packets = finish(&mut rig);

        let (mut needs, mut calls) = (self.needs(&program).into_iter().peekable(), Vec::new());
        let mut flow = packets.iter().copied().filter(|it| !it.is_timing() && *it != Mode(1));
        let mut rest = Vec::new();
        while let Some(packet) = flow.next() {
            while let Some(Need::Call(next)) = needs.next_if(|need| matches!(need, Need::Call(_))) {
                calls.push(next);
                calls.drain(..calls.len().saturating_sub(64));
            }
            match (packet, needs.next_if(|_| packet != Psb)) {
                (Psb, _) => assert!(flow.any(|packet| packet == PsbEnd)),
                (found, Some(Need::Exactly(needed))) => assert_eq!(found, needed),
                (Tip(found), Some(Need::Return(to))) => assert_eq!(found, to),
                (Taken(true), Some(Need::Return(to))) => assert_eq!(calls.pop(), Some(to)),
                (Pgd(found), Some(Need::Leave(to))) => assert_eq!(found.unwrap_or(to), to),
                (found, None) => rest.push(found),
                (found, Some(need)) => panic!("{found:x?} for {need:x?}"),
            }
        }
        assert!(needs.all(|need| matches!(need, Need::Call(_))), "the trace ends early");
        assert!(matches!(rest[..], [] | [Fup(_), Pgd(None)]), "{rest:x?}");

        let ticks = packets.iter().filter(|packet| matches!(packet, Mtc(_)));
        let periods = if self.control & MTC_EN != 0 { rig.machine.registers.tsc / 128 } else { 0 };
        assert!(ticks.copied().eq((1..=periods).map(|period| Mtc(period % 256))));
    }
}
