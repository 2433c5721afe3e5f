//! Makes /dev/stdout and /dev/stderr open when the command's output is a socket.
//!
//! No socket can be opened through /proc/self/fd, so a FIFO must stand in for ours, and yet a
//! process whose stream has been redirected must get its own. Only a FUSE server can give each
//! reader of a link another target. This one serves the links `1` and `2`, and nothing else.

use crate::linux::{self, Fd, Interest, O_NONBLOCK, O_RDWR, POLLIN, S_IFDIR, S_IFLNK};
use crate::protocol::{FILE_TIME, SPARE_OUTPUT, STREAM_LINKS};
use crate::text::Text;

// From include/uapi/linux/fuse.h.
const LOOKUP: u32 = 1;
const FORGET: u32 = 2;
const GETATTR: u32 = 3;
const READLINK: u32 = 5;
const STATFS: u32 = 17;
const INIT: u32 = 26;
const OPENDIR: u32 = 27;
const READDIR: u32 = 28;
const INTERRUPT: u32 = 36;
const BATCH_FORGET: u32 = 42;
const VERSION: [u32; 2] = [7, 22];
const IN_HEADER_SIZE: usize = 40;
/// The folder's node. Link N is node `ROOT + N`.
const ROOT: u32 = 1;

const ENOENT: i32 = 2;
const ENOSYS: i32 = 38;

pub struct StreamLinks {
    device: Fd,
    /// What /proc shows for the command's end of the socket.
    socket: Text,
}

impl StreamLinks {
    pub fn mount(socket: &Fd) -> linux::Result<Self> {
        let socket = Text::new(b"socket:[").and_number(socket.status(c"")?.inode).and(b"]");
        let device = Fd::open(c"/dev/fuse", O_RDWR | O_NONBLOCK)?;
        let options = Text::new(b"rootmode=40000,user_id=0,group_id=0,allow_other,fd=");
        linux::mount(c"vmm", STREAM_LINKS, c"fuse", 0, options.and_number(device.number()).get())?;
        Ok(Self { device, socket })
    }

    pub fn interest(&self) -> Interest {
        self.device.interest(POLLIN)
    }

    /// Answers one request. Fails once the command has unmounted the links.
    pub fn serve(&self, buffer: &mut [u8], has_spare: bool) -> linux::Result<()> {
        let length = match self.device.read(buffer) {
            Err(linux::EAGAIN) => return Ok(()),
            result => result?,
        };
        let (header, name) = buffer[..length].split_at(IN_HEADER_SIZE);
        let word = |index: usize| u32::from_ne_bytes(header.as_chunks().0[index]);
        let (opcode, unique, node, process) = (word(1), [word(2), word(3)], word(4), word(8));
        let reply = |errno: i32, words: &[&[u32]], text: &[u8]| {
            let words = words.iter().copied().flatten();
            let size = 16 + 4 * words.clone().count() + text.len();
            let header = [size as u32, -errno as u32, unique[0], unique[1]];
            let bytes = header.iter().chain(words).flat_map(|word| word.to_ne_bytes());
            let mut message = [0; 160];
            message.iter_mut().zip(bytes.chain(text.iter().copied())).for_each(|(to, b)| *to = b);
            // It only fails if the caller has gone.
            let _ = self.device.write(&message[..size]);
        };
        match (opcode, name) {
            (INIT, _) => reply(0, &[&VERSION, &[0; 4]], b""),
            (LOOKUP, &[digit @ (b'1' | b'2'), 0]) => {
                let node = ROOT + u32::from(digit - b'0');
                reply(0, &[&[node], &[0; 9], &attributes(node)], b"");
            }
            (LOOKUP, _) => reply(ENOENT, &[], b""),
            (GETATTR, _) => reply(0, &[&[0; 4], &attributes(node)], b""),
            (READLINK, _) => {
                let stream = u64::from(node - ROOT);
                let own = Text::new(b"/proc/self/fd/").and_number(stream);
                let is_ours = has_spare && self.is_socket(process, stream);
                reply(0, &[], if is_ours { SPARE_OUTPUT } else { own.get() }.to_bytes());
            }
            (STATFS, _) => reply(0, &[&[0; 20]], b""),
            (OPENDIR, _) => reply(0, &[&[0; 4]], b""),
            (READDIR, _) => reply(0, &[], b""),
            (FORGET | BATCH_FORGET | INTERRUPT, _) => {}
            _ => reply(ENOSYS, &[], b""),
        }
        Ok(())
    }

    fn is_socket(&self, process: u32, stream: u64) -> bool {
        let path = Text::new(b"/proc/").and_number(process.into()).and(b"/fd/").and_number(stream);
        let mut target = [0; 32];
        let length = Fd::CWD.read_link(path.get(), &mut target).unwrap_or(0);
        target[..length] == *self.socket.get().to_bytes()
    }
}

/// `struct fuse_attr`.
fn attributes(node: u32) -> [u32; 22] {
    const MODIFIED: usize = 8;
    const MODE: usize = 15;
    const LINKS: usize = 16;
    let mut words = [0; 22];
    (words[0], words[MODIFIED], words[LINKS]) = (node, FILE_TIME, 1);
    words[MODE] = if node == ROOT { S_IFDIR | 0o755 } else { S_IFLNK | 0o777 };
    words
}
