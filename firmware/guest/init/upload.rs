//! Takes the plan and the files' contents from vmm, a mailbox at a time.

use core::ops::Range;

use crate::linux::{self, EIO};
use crate::mailbox::Mailbox;
use crate::protocol::Request;

pub struct Upload {
    /// The part of the mailbox's data that has not been taken.
    unread: Range<usize>,
}

impl Upload {
    /// The mailbox's data must start with the results of `boot_steps` steps.
    pub fn start(mailbox: &mut Mailbox, boot_steps: usize) -> Self {
        Self { unread: 0..mailbox.call(Request::Load, &[], boot_steps).length }
    }

    /// Passes the next `size` bytes to `accept`, in pieces.
    pub fn take(
        &mut self,
        mailbox: &mut Mailbox,
        mut size: usize,
        accept: &mut dyn FnMut(&[u8]) -> linux::Result<()>,
    ) -> linux::Result<()> {
        while size > 0 {
            if self.unread.is_empty() {
                *self = Self::start(mailbox, 0);
            }
            let piece = &mailbox.data()[self.unread.clone()][..size.min(self.unread.len())];
            if piece.is_empty() {
                return Err(EIO);
            }
            self.unread.start += piece.len();
            size -= piece.len();
            accept(piece)?;
        }
        Ok(())
    }

    pub fn fill(&mut self, mailbox: &mut Mailbox, buffer: &mut [u8]) -> linux::Result<()> {
        let mut filled = 0;
        self.take(mailbox, buffer.len(), &mut |piece| {
            buffer[filled..][..piece.len()].copy_from_slice(piece);
            filled += piece.len();
            Ok(())
        })
    }
}
