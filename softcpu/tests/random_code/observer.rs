//! An observer that keeps a digest of all that it sees, and lets that decide where runs end.

use std::hash::{DefaultHasher, Hash, Hasher};

use softcpu::{Observer, Stretch};

#[derive(Default)]
pub struct Digester {
    digest: DefaultHasher,
    pub instructions: u64,
}

impl Digester {
    pub fn digest(&self) -> u64 {
        self.digest.finish()
    }
}

impl Observer for Digester {
    fn observe(&mut self, mut stretch: Stretch) -> Option<usize> {
        let (mut accesses, mut count) = (stretch.accesses.iter(), 0);
        let mut current = stretch.code.next();
        while let Some(straight) = current {
            current = stretch.code.next();
            let mut offset = 0;
            for shape in straight.shapes {
                let is_first = count == 0 && stretch.delivered;
                let place = (straight.linear + offset, straight.physical + offset);
                let registers = (shape.reads, shape.address, shape.writes);
                (stretch.user, is_first, place, registers, shape.class as u8)
                    .hash(&mut self.digest);
                let mut has_more = shape.reaches_memory;
                while has_more {
                    let access = accesses.next().expect("the instruction has its accesses");
                    (access.linear.0, access.physical.0, access.kind as u8, access.first)
                        .hash(&mut self.digest);
                    has_more = !access.last;
                }
                if shape.branch.is_some() {
                    current.map_or(stretch.next, |next| next.linear).hash(&mut self.digest);
                }
                (offset, count) = (offset + u64::from(shape.length), count + 1);
                self.instructions += u64::from(!stretch.unfinished);
                if self.digest().is_multiple_of(500) {
                    return Some(count);
                }
            }
        }
        assert!(accesses.next().is_none(), "each access has its instruction");
        None
    }
}
