//! What each class of instruction costs on one model.

use softcpu::Class;

use crate::figures::Figures;

/// What instructions may have to queue for, besides the ports for loads and stores.
#[derive(Clone, Copy, Default)]
pub enum Unit {
    /// There are as many integer units as issue slots.
    #[default]
    Any,
    Multiplier,
    Divider,
    Vector,
    FloatAdder,
    FloatMultiplier,
}

impl Unit {
    pub const COUNT: usize = 8;
}

/// In slots.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub latency: u32,
    /// For how long it keeps its unit.
    pub occupancy: u16,
    /// Between one of its accesses and the next.
    pub pace: u16,
    pub micro_ops: u8,
    pub unit: Unit,
    /// It waits for all instructions before it, and those after it wait for it.
    pub drains: bool,
}

/// By [`Class`].
pub type Costs = [Cost; Class::COUNT.next_power_of_two()];

pub fn of(figures: &Figures) -> Costs {
    let &Figures { width, float_ports, .. } = figures;
    let plain = |micro_ops, cycles: u64| Cost {
        micro_ops,
        latency: (cycles * width) as u32,
        ..Cost::default()
    };
    let on = |unit, cycles, slots: u64| Cost { unit, occupancy: slots as u16, ..plain(1, cycles) };
    let divider = |[latency, interval]: [u64; 2]| on(Unit::Divider, latency, interval * width);
    let paced = |micro_ops, cycles, pace: u64| Cost {
        pace: (pace * width) as u16,
        ..plain(micro_ops, cycles)
    };
    let draining = |cost| Cost { drains: true, ..cost };
    let [string_start, string_line] = figures.string;
    let mut costs = Costs::default();
    for (class, cost) in [
        (Class::Move, plain(1, 0)),
        (Class::Conditional, plain(0, 0)),
        (Class::Integer, plain(1, 1)),
        (Class::Multiply, on(Unit::Multiplier, 3, width)),
        (Class::Divide, Cost { micro_ops: 4, ..divider(figures.divide) }),
        (Class::Vector, on(Unit::Vector, 1, width / 3)),
        (Class::VectorMultiply, on(Unit::FloatMultiplier, 4, width / float_ports)),
        (Class::FloatAdd, on(Unit::FloatAdder, figures.float_add, width / float_ports)),
        (
            Class::FloatMultiply,
            on(Unit::FloatMultiplier, figures.float_multiply, width / float_ports),
        ),
        (Class::FloatDivide, divider(figures.float_divide)),
        (Class::Microcoded, paced(24, 30, 1)),
        (Class::Locked, draining(plain(8, figures.locked - figures.l1))),
        (Class::FastString, draining(paced(16, string_start, string_line))),
        // These take about a cycle for each byte.
        (Class::SlowString, draining(paced(16, string_start, 64))),
        (Class::Ordered, draining(plain(8, 15))),
        (Class::Pause, draining(plain(4, figures.pause))),
        (Class::SystemCall, draining(plain(24, figures.system_call))),
        (Class::Serializing, draining(plain(32, 100))),
    ] {
        costs[class as usize] = cost;
    }
    costs
}
