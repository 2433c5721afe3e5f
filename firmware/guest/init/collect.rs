//! Sends the `--out` folders back: their files, folders and symbolic links, and nothing else.

use core::ffi::CStr;

use crate::linux::{self, Fd, O_RDONLY, S_IFDIR, S_IFLNK, S_IFMT, S_IFREG};
use crate::mailbox::Mailbox;
use crate::plan::Plan;
use crate::protocol::{FILE_TIME, Request, Step};

pub fn run(plan: &Plan, mailbox: &mut Mailbox) -> linux::Result<()> {
    for (index, path) in plan.all(Step::Collect).enumerate() {
        // A command that removed the folder has left nothing in it.
        let Ok(folder) = Fd::open(path, O_RDONLY) else { continue };
        mailbox.send(Request::Collect, [index as u32, 0], &[]);
        send_contents(&folder, mailbox)?;
    }
    Ok(())
}

fn send_contents(folder: &Fd, mailbox: &mut Mailbox) -> linux::Result<()> {
    folder.for_each_name(&mut |name| send_entry(folder, name, mailbox))
}

fn send_entry(folder: &Fd, name: &CStr, mailbox: &mut Mailbox) -> linux::Result<()> {
    let status = folder.status(name)?;
    match status.mode & S_IFMT {
        S_IFDIR => {
            mailbox.send(Request::Enter, [status.mode, 0], name.to_bytes());
            send_contents(&folder.open_in(name)?, mailbox)?;
            mailbox.send(Request::Leave, [0; 2], &[]);
        }
        S_IFREG => {
            let file = folder.open_in(name)?;
            let untouched = status.modified == FILE_TIME.into();
            mailbox.send(Request::File, [status.mode, untouched.into()], name.to_bytes());
            while let length @ 1.. = file.read(mailbox.data())? {
                mailbox.call(Request::Data, [0; 2], length);
            }
            mailbox.send(Request::Close, [0; 2], &[]);
        }
        S_IFLNK => {
            let (head, target) = mailbox.data().split_at_mut(name.count_bytes() + 1);
            head.copy_from_slice(name.to_bytes_with_nul());
            let length = head.len() + folder.read_link(name, target)?;
            mailbox.call(Request::Symlink, [0; 2], length);
        }
        _ => {}
    }
    Ok(())
}
