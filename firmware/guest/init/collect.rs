//! Sends the `--out` folders back: their files, folders and symbolic links, and nothing else.

use core::ffi::CStr;

use crate::linux::{self, Fd, O_RDONLY, S_IFDIR, S_IFLNK, S_IFREG};
use crate::mailbox::Mailbox;
use crate::plan::Plan;
use crate::protocol::{Reply, Request, Step};

/// `began` is the date when the command did.
pub fn run(plan: &Plan, began: i64, mailbox: &mut Mailbox) -> linux::Result<()> {
    for (index, path) in plan.all(Step::Collect).enumerate() {
        // A command that removed the folder has left nothing in it.
        let Ok(folder) = Fd::open(path, O_RDONLY) else { continue };
        mailbox.send(Request::Collect, &[index as u64, began as u64, linux::date() as u64], &[]);
        send_contents(&folder, mailbox)?;
    }
    Ok(())
}

fn send_contents(folder: &Fd, mailbox: &mut Mailbox) -> linux::Result<()> {
    folder.for_each_name(&mut |name| send_entry(folder, name, mailbox))
}

fn send_entry(folder: &Fd, name: &CStr, mailbox: &mut Mailbox) -> linux::Result<()> {
    let status = folder.status(name)?;
    let identity = if status.links > 1 { status.inode } else { 0 };
    let values = [status.mode.into(), status.modified() as u64, identity];
    let mut is_wanted = |kind| mailbox.send(kind, &values, name.to_bytes()).reply != Reply::Closed;
    match status.kind() {
        S_IFDIR if is_wanted(Request::Enter) => {
            send_contents(&folder.open_in(name)?, mailbox)?;
            mailbox.send(Request::Leave, &[], &[]);
        }
        S_IFREG if is_wanted(Request::File) => {
            let file = folder.open_in(name)?;
            while let length @ 1.. = file.read(mailbox.data())?
                && mailbox.call(Request::Data, &[], length).reply != Reply::Closed
            {}
            mailbox.send(Request::Close, &[], &[]);
        }
        S_IFLNK => {
            let (head, target) = mailbox.data().split_at_mut(name.count_bytes() + 1);
            head.copy_from_slice(name.to_bytes_with_nul());
            let length = head.len() + folder.read_link(name, target)?;
            mailbox.call(Request::Symlink, &values, length);
        }
        _ => {}
    }
    Ok(())
}
