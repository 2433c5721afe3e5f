//! One table for each model.
//!
//! The figures are rounded from Intel's Optimization Reference Manual, chapter 2 and the appendix on
//! instruction latency, and from AMD's Software Optimization Guides for Zen 2 and Zen 4. None
//! gives the cost of reaching memory or the kernel, so those are typical of machines of the time.

use vpmu::Model;

/// In cycles, unless they count something.
#[derive(Clone, Copy)]
pub struct Figures {
    /// Issue slots in a cycle.
    pub width: u64,
    /// The entries of the reorder buffer, the store buffer, and the buffers for first-level misses.
    pub window: usize,
    pub store_buffer: usize,
    pub fill_buffers: usize,
    /// How many of each can start in a cycle.
    pub load_ports: u64,
    pub store_ports: u64,
    pub float_ports: u64,
    /// From a mispredicted branch's result to the issue of the right instruction.
    pub misprediction: u64,

    /// From an address to its data, by where that is.
    pub l1: u64,
    pub l2: u64,
    pub llc: u64,
    pub memory: u64,
    pub other_cache: u64,
    /// What the data TLB adds if it misses.
    pub second_tlb: u64,
    pub walk: u64,
    /// Between two lines that one processor gets from there.
    pub llc_line: u64,
    pub memory_line: u64,

    /// The latencies of instructions, and for the dividers how soon the next can start.
    pub divide: [u64; 2],
    pub float_add: u64,
    pub float_multiply: u64,
    pub float_divide: [u64; 2],
    pub locked: u64,
    pub pause: u64,
    /// What a fast string instruction takes to start, and for each line.
    pub string: [u64; 2],
    /// Each way, for SYSCALL and for an interrupt.
    pub system_call: u64,
    pub interrupt: u64,
}

impl Figures {
    pub fn of(model: Model) -> Self {
        let figures = match model {
            Model::Core2 => CORE2,
            Model::Nehalem => NEHALEM,
            Model::Haswell => HASWELL,
            Model::Icelake => ICELAKE,
            Model::SapphireRapids => SAPPHIRE_RAPIDS,
            Model::Zen2 => ZEN2,
            Model::Zen4 => ZEN4,
            _ => SKYLAKE,
        };
        Self { width: vpmu::modelled::slots(model), ..figures }
    }
}

const SKYLAKE: Figures = Figures {
    width: 4,
    window: 224,
    store_buffer: 56,
    fill_buffers: 10,
    load_ports: 2,
    store_ports: 1,
    float_ports: 2,
    misprediction: 15,
    l1: 4,
    l2: 12,
    llc: 42,
    memory: 200,
    other_cache: 80,
    second_tlb: 8,
    walk: 30,
    llc_line: 4,
    memory_line: 12,
    divide: [24, 8],
    float_add: 4,
    float_multiply: 4,
    float_divide: [14, 4],
    locked: 18,
    pause: 140,
    string: [30, 2],
    system_call: 40,
    interrupt: 250,
};

const ICELAKE: Figures = Figures {
    window: 352,
    store_buffer: 72,
    fill_buffers: 12,
    store_ports: 2,
    misprediction: 16,
    l1: 5,
    l2: 13,
    divide: [14, 6],
    string: [15, 1],
    ..SKYLAKE
};

const SAPPHIRE_RAPIDS: Figures = Figures {
    window: 512,
    store_buffer: 112,
    fill_buffers: 16,
    load_ports: 3,
    misprediction: 17,
    l2: 16,
    llc: 75,
    memory: 280,
    other_cache: 130,
    float_add: 2,
    pause: 160,
    ..ICELAKE
};

const HASWELL: Figures = Figures {
    window: 192,
    store_buffer: 42,
    l2: 11,
    llc: 34,
    llc_line: 5,
    divide: [26, 9],
    float_add: 3,
    float_multiply: 5,
    float_divide: [18, 12],
    locked: 19,
    pause: 10,
    string: [35, 2],
    ..SKYLAKE
};

const NEHALEM: Figures = Figures {
    window: 128,
    store_buffer: 32,
    load_ports: 1,
    float_ports: 1,
    misprediction: 17,
    l2: 10,
    llc: 38,
    memory_line: 18,
    divide: [26, 12],
    float_divide: [22, 20],
    string: [40, 4],
    ..HASWELL
};

/// Its second level is the last.
const CORE2: Figures = Figures {
    window: 96,
    store_buffer: 20,
    fill_buffers: 8,
    misprediction: 15,
    l1: 3,
    llc: 15,
    memory: 250,
    other_cache: 100,
    memory_line: 30,
    locked: 22,
    ..NEHALEM
};

const ZEN2: Figures = Figures {
    width: 6,
    store_buffer: 48,
    fill_buffers: 22,
    misprediction: 18,
    llc: 39,
    memory: 240,
    other_cache: 90,
    llc_line: 3,
    memory_line: 10,
    divide: [20, 14],
    float_add: 3,
    float_multiply: 3,
    float_divide: [13, 5],
    locked: 17,
    pause: 65,
    ..SKYLAKE
};

const ZEN4: Figures = Figures {
    window: 320,
    store_buffer: 64,
    fill_buffers: 24,
    load_ports: 3,
    store_ports: 2,
    misprediction: 13,
    l2: 14,
    llc: 50,
    divide: [14, 7],
    locked: 8,
    ..ZEN2
};
