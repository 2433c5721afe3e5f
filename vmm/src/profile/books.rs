//! Dividing each run among the functions that it has passed through.

use rustc_hash::FxHashMap;
use softcpu::Packed;
use timing::Milestone;

use super::calls::{Node, ROOT, Run, Stack, Target, Tree};
use super::code::{Code, Function};
use super::event::{Event, Totals};
use super::names;
use super::symbols::Symbols;
use super::tasks::Process;

const RECENT_BITS: u32 = 14;

/// Reads a run from its start to its end.
struct Meter<'a> {
    /// One for the start, each taken branch and the end, if the model has looked.
    milestones: &'a [Milestone],
    passed: Totals,
}

impl<'a> Meter<'a> {
    fn new(milestones: &'a [Milestone]) -> Self {
        Self { milestones, passed: Totals::default() }
    }

    /// What has happened from the last point to the one with these counts.
    fn advance(&mut self, counts: Packed) -> Totals {
        let counts = counts.unpack();
        while let [_, next, ..] = self.milestones
            && next.instructions <= counts.instructions
        {
            self.milestones = &self.milestones[1..];
        }
        let now = Totals::new(&counts, self.milestones.first());
        now - std::mem::replace(&mut self.passed, now)
    }
}

/// A target that a branch has lately had.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Recent {
    address: u64,
    /// That of its process. None has 0.
    version: u32,
    function: u32,
    /// The node of the target lies under this one.
    parent: Option<u32>,
    target: Target,
}

/// Finds the node for a branch's target.
struct Finder {
    code: Code,
    tree: Tree,
    /// Otherwise each function has one node.
    keeps_paths: bool,
    recent: Box<[Recent; 1 << RECENT_BITS]>,
}

impl Finder {
    #[inline(always)]
    fn find(&mut self, process: &Process, address: u64, parent: u32) -> Target {
        let parent = if self.keeps_paths { parent } else { ROOT };
        let slot = address.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (u64::BITS - RECENT_BITS);
        let recent = &mut self.recent[slot as usize];
        if (recent.address, recent.version) != (address, process.version) {
            let (span, function, is_wanted) = self.code.find(&process.space, address);
            let target = Target { span, node: ROOT, is_wanted };
            *recent = Recent { address, version: process.version, function, parent: None, target };
        }
        if recent.parent != Some(parent) {
            (recent.parent, recent.target.node) =
                (Some(parent), self.tree.child(parent, recent.function));
        }
        recent.target
    }
}

pub struct Books {
    finder: Finder,
    /// What a skimmed run has for each node, and those that have any.
    skimmed: Vec<Packed>,
    charged: Vec<u32>,
    /// What the last run has for some nodes. The root takes what is not counted.
    shares: Vec<(u32, Totals)>,
    /// By where each stretch of code began, since the kernel's symbols come last.
    kernel: FxHashMap<u64, Totals>,
}

impl Books {
    pub fn new(code: Code, keeps_paths: bool) -> Self {
        let recent =
            vec![Recent::default(); 1 << RECENT_BITS].try_into().ok().expect("it is that long");
        let (skimmed, charged, shares, kernel) = Default::default();
        Self {
            finder: Finder { code, tree: Tree::new(), keeps_paths, recent },
            skimmed,
            charged,
            shares,
            kernel,
        }
    }

    pub fn code(&mut self) -> &mut Code {
        &mut self.finder.code
    }

    pub fn enter_kernel_run(&mut self, run: &Run, milestones: &[Milestone]) {
        let (mut meter, mut place) = (Meter::new(milestones), run.start.to);
        for (counts, next) in run.marks.iter().map(|it| (it.counts, it.to)).chain([(run.end, 0)]) {
            *self.kernel.entry(std::mem::replace(&mut place, next)).or_default() +=
                meter.advance(counts);
        }
    }

    pub fn enter_user_run(
        &mut self,
        run: &Run,
        milestones: &[Milestone],
        stack: &mut Stack,
        process: &Process,
    ) {
        let Self { finder, skimmed, charged, shares, .. } = self;
        let counts_all = finder.code.wanted.is_none();
        if milestones.is_empty() {
            // Each mark can add a node.
            let most = finder.tree.nodes.len() + run.marks.len() + 1;
            skimmed.resize(most.max(skimmed.len()), Packed::default());
            charged.resize(charged.len().max(run.marks.len() + 2), ROOT);
            let (sums, nodes, mut count, mut passed) =
                (&mut skimmed[..], &mut charged[..], 0, run.start.counts);
            let charge = |node: u32, is_inside, counts| {
                let node = if counts_all || is_inside { node } else { ROOT };
                let sum = &mut sums[node as usize];
                nodes[count] = node;
                count += usize::from(sum.unpack().instructions == 0);
                sum.add(std::mem::replace(&mut passed, counts), counts);
            };
            stack.follow(run, charge, |to, parent| finder.find(process, to, parent));
            let sum = |&node: &u32| {
                (node, Totals::new(&std::mem::take(&mut skimmed[node as usize]).unpack(), None))
            };
            shares.extend(charged[..count].iter().map(sum));
        } else {
            let mut meter = Meter::new(milestones);
            let charge = |node, is_inside, counts| {
                shares.push((
                    if counts_all || is_inside { node } else { ROOT },
                    meter.advance(counts),
                ));
            };
            stack.follow(run, charge, |to, parent| finder.find(process, to, parent));
        }
        for (node, totals) in shares.drain(..).filter(|&(node, _)| node != ROOT) {
            finder.tree.nodes[node as usize].totals += totals;
        }
    }

    /// The functions, and the tree with its root first. The kernel's functions have no callers.
    pub fn close(self, kernel: &Symbols, slots_in_a_cycle: u64) -> (Vec<Function>, Vec<Node>) {
        let Finder { mut code, mut tree, .. } = self.finder;
        let mut stretches = Vec::from_iter(self.kernel);
        stretches.sort_by_key(|&(address, _)| address);
        let of_kernel = |name| Function { name, object: "kernel".into(), is_kernel: true };
        let whole = code.number(of_kernel("[kernel]".into()));
        let top = tree.child(ROOT, whole);
        for (address, totals) in stretches {
            let name = kernel.find(address).1.map(|symbol| names::demangle(&kernel.0[symbol].name));
            let function = name.map_or(whole, |name| code.number(of_kernel(name)));
            let node = tree.child(top, function);
            tree.nodes[node as usize].totals += totals;
        }
        // Each node passes on what does not make a whole cycle, so that a ring's sum loses none.
        let mut rests = [0; 2];
        for Node { function, totals, .. } in &mut tree.nodes[1..] {
            let rest = &mut rests[usize::from(code.functions[*function as usize].is_kernel)];
            let slots = totals[Event::Cycles] + *rest;
            (totals[Event::Cycles], *rest) = (slots / slots_in_a_cycle, slots % slots_in_a_cycle);
        }
        (code.functions, tree.nodes)
    }
}
