//! The tree of calls, and each thread's place in it.
//!
//! Frames are told by the stack pointer alone, so tail calls, exceptions and `longjmp` need no rule.

use rustc_hash::FxHashMap;
use softcpu::{Mark, Packed};

use super::code::Span;
use super::event::Totals;

pub const ROOT: u32 = 0;
/// After so many, a new path starts at the root.
const MOST_NODES: usize = 1 << 19;
const MOST_FRAMES: usize = 1 << 16;

/// A function, as one path of calls reaches it.
#[derive(Clone, Default)]
pub struct Node {
    /// It comes earlier in the tree.
    pub parent: u32,
    pub function: u32,
    /// Without those of its children.
    pub totals: Totals,
}

pub struct Tree {
    pub nodes: Vec<Node>,
    children: FxHashMap<(u32, u32), u32>,
}

impl Tree {
    pub fn new() -> Self {
        Self { nodes: vec![Node::default()], children: FxHashMap::default() }
    }

    /// A function that is on the path already takes its node there, which folds recursion.
    #[inline(never)]
    pub fn child(&mut self, parent: u32, function: u32) -> u32 {
        if let Some(&child) = self.children.get(&(parent, function)) {
            return child;
        }
        if parent != ROOT && self.children.len() >= MOST_NODES {
            return self.child(ROOT, function);
        }
        let path =
            std::iter::successors(Some(parent), |&node| Some(self.nodes[node as usize].parent));
        let mut path = path.take_while(|&node| node != ROOT);
        let child = path.find(|&node| self.nodes[node as usize].function == function);
        let child = child.unwrap_or_else(|| {
            self.nodes.push(Node { parent, function, totals: Totals::default() });
            self.nodes.len() as u32 - 1
        });
        self.children.insert((parent, function), child);
        child
    }
}

/// What one ring has retired in one run.
pub struct Run<'a> {
    pub start: Mark,
    pub marks: &'a [Mark],
    pub end: Packed,
}

#[derive(Clone, Copy)]
struct Frame {
    span: Span,
    /// The stack pointer when the function was entered.
    stack: u64,
    node: u32,
}

/// Where a branch leads.
#[derive(Clone, Copy, Default)]
pub struct Target {
    pub span: Span,
    pub node: u32,
    /// `--inside` names its function.
    pub is_wanted: bool,
}

/// That of one thread.
#[derive(Clone)]
pub struct Stack {
    /// The first is in no function, and is never left.
    frames: Vec<Frame>,
    /// The stack pointer at the outermost call of a wanted function.
    wanted: u64,
}

/// That, if there is no such call.
const OUTSIDE: u64 = u64::MAX;

impl Stack {
    pub fn new() -> Self {
        Self {
            frames: vec![Frame { span: Span::default(), stack: u64::MAX, node: ROOT }],
            wanted: OUTSIDE,
        }
    }

    /// That of the program which this thread executes. If it is inside, all of that is.
    pub fn after_exec(&self) -> Self {
        Self { wanted: if self.is_inside() { OUTSIDE - 1 } else { OUTSIDE }, ..Self::new() }
    }

    pub fn is_inside(&self) -> bool {
        self.wanted != OUTSIDE
    }

    /// Follows a run's marks. At each that leaves a function, and at the end, `charge` gets that
    /// function's node and whether it was inside. `find` gives the target of a branch from a node.
    #[inline(always)]
    pub fn follow(
        &mut self,
        run: &Run,
        mut charge: impl FnMut(u32, bool, Packed),
        mut find: impl FnMut(u64, u32) -> Target,
    ) {
        let (frames, mut wanted) = (&mut self.frames, self.wanted);
        let mut top = frames[frames.len() - 1];
        for marks in [std::slice::from_ref(&run.start), run.marks] {
            for &Mark { counts, to, stack } in marks {
                if top.span.contains(to) && stack <= wanted {
                    continue;
                }
                charge(top.node, wanted != OUTSIDE, counts);
                wanted = if stack <= wanted { wanted } else { OUTSIDE };
                // A frame at the same depth has made a tail call.
                while let [.., caller, _] = frames[..]
                    && (top.stack < stack
                        || (top.stack == stack || frames.len() == MOST_FRAMES)
                            && !top.span.contains(to))
                {
                    top = caller;
                    frames.pop();
                }
                if !top.span.contains(to) {
                    let Target { span, node, is_wanted } = find(to, top.node);
                    top = Frame { span, stack, node };
                    frames.push(top);
                    wanted = if is_wanted && wanted == OUTSIDE { stack } else { wanted };
                }
            }
        }
        charge(top.node, wanted != OUTSIDE, run.end);
        self.wanted = wanted;
    }
}
