//! What vmm and its Linux init say to each other. Both are compiled from this file.
//!
//! The initramfs holds a plan of the [`Step`]s that every guest takes. Everything else goes through
//! a mailbox: a [`Header`] page and some data pages of init's own memory, which vmm reads and writes
//! in place. The serial console carries only single bytes that say "look", so the guest needs no
//! other driver. Init always speaks first, and vmm answers before the guest's next instruction.
//!
//! Up to [`signal::OPEN`] the guest knows nothing of its command, so one boot can serve any.

use core::ffi::CStr;

/// Defines an enum that travels as a `u32`.
macro_rules! codes {
    ($(#[$doc:meta])* $name:ident from $first:literal {
        $(#[$head_doc:meta])* $head:ident, $($(#[$tail_doc:meta])* $tail:ident,)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u32)]
        pub enum $name {
            $(#[$head_doc])* $head = $first,
            $($(#[$tail_doc])* $tail,)*
        }

        impl $name {
            pub fn from_code(code: u32) -> Option<Self> {
                [Self::$head, $(Self::$tail),*].into_iter().find(|&value| value as u32 == code)
            }
        }
    };
}

/// Where the initramfs holds the boot plan.
pub const BOOT_PLAN: &CStr = c"/.vmm/plan";
/// Where it holds a node for the serial port, out of reach of later mounts.
pub const SERIAL_PORT: &CStr = c"/.vmm/ttyS0";
/// Where it has an empty folder, for the mailbox's file system.
pub const MAILBOX: &CStr = c"/.vmm/mailbox";
/// A FIFO that leads where standard output does, if that is a [`Stream::Socket`].
pub const SPARE_OUTPUT: &CStr = c"/.vmm/output";
/// The folder of the links `1` and `2`, through which /dev/stdout and /dev/stderr then lead.
pub const STREAM_LINKS: &CStr = c"/.vmm/streams";
/// The time of every file that the guest is given, in seconds since 1970.
pub const FILE_TIME: u32 = 1_000_000_000;
/// `perf_event_max_sample_rate`. No guest can take PMIs so fast and still serve its timer.
pub const SAMPLE_RATE: &str = "10000000";

/// The bytes that init mixes into the console's output. None of them occurs in UTF-8 text.
pub mod signal {
    /// This byte and the three after it are the base-4 digits of the header's page frame number.
    pub const DIGIT: u8 = 0xF8;
    /// The digits, most significant first, are complete.
    pub const OPEN: u8 = 0xFC;
    /// There will be no mailbox, since /proc cannot be mounted.
    pub const NO_PROC: u8 = 0xFD;
    /// There will be no mailbox, since init cannot learn its physical addresses.
    pub const NO_PAGEMAP: u8 = 0xFE;
    /// The mailbox holds a request.
    pub const RING: u8 = 0xFF;
}

/// The bytes that vmm sends to the console.
pub mod wake {
    /// The mailbox holds the reply for which init has gone to sleep.
    pub const ANSWERED: u8 = b'.';
    /// A `Poll` would find something.
    pub const ATTENTION: u8 = b'!';
}

/// How `vmm stat` learns of its command.
///
/// On each CPU, init opens a perf event that the command and its children inherit. The kernel puts
/// that in a counter just while one of them runs, which vmm sees. It also writes their forks, switches
/// and mappings to the event's ring. Init speaks by CPUID, since vmm needs its page tables to follow.
pub mod profile {
    /// It has a CMASK that no tool uses, and counts in neither ring.
    pub const EVENT: u64 = 0x5A00_00C4;
    /// The pages of data in a ring, which follow its header's.
    pub const RING_PAGES: usize = 32;

    /// The value of EAX. ECX is one of those below, and RDI an address.
    pub const LEAF: u32 = 0x4000_766D;
    /// The ring of the CPU whose number is in RSI.
    pub const RING: u32 = 0;
    /// A byte that vmm sets if it wants the kernel's symbols, which take long to list. The plan cannot
    /// say so, or the report's format would change the guest.
    pub const ASK: u32 = 1;
    /// The next RSI bytes of /proc/kallsyms.
    pub const SYMBOLS: u32 = 2;
}

pub const PAGE: usize = 4096;
pub const DATA_PAGES: usize = 64;
/// The most data in one message.
pub const CAPACITY: usize = DATA_PAGES * PAGE;
/// The most in one [`Reply::Input`], which is what a Linux pipe holds.
pub const INPUT_SIZE: usize = 16 * PAGE;

/// A message's numbers. A time is a signed count of nanoseconds since 1970.
pub type Values = [u64; 3];

/// Those of a message that has only the first few.
pub fn values(first: &[u64]) -> Values {
    core::array::from_fn(|index| first.get(index).copied().unwrap_or(0))
}

#[repr(C)]
pub struct Header {
    /// A [`Request`] or a [`Reply`]. It is written last.
    pub kind: u32,
    /// The number of bytes in the data pages.
    pub length: u32,
    pub values: Values,
    /// Not 0 while init waits for [`wake::ANSWERED`].
    pub asleep: u64,
    /// The page frame number of each data page.
    pub frames: [u64; DATA_PAGES],
}

codes! {
    /// Init's messages. `values` are listed in brackets.
    Request from 1 {
        /// Asks for the next piece of the upload: the plan's length in eight bytes, the plan, and
        /// the contents for each of its `File` steps. The first one's data is a byte for each step
        /// of the boot plan: its errno, or 0.
        Load,
        /// (index in the plan, errno). vmm decides whether the machine goes on.
        StepFailed,
        /// (errno). Init cannot go on, and the data says what it was trying to do.
        Failed,
        /// The command is about to start. The reply is `Resize` if it gets a terminal.
        Starting,
        /// (errno). The command could not be executed.
        NotExecuted,
        /// (1 if there is room for input). Asks for `Input`, `Signal`, `Resize` or `Storm`.
        Poll,
        /// (1 for standard output, 2 for standard error), and data. The reply may be `Closed`.
        Output,
        /// The path of a perf.data that the command has left in the guest's memory.
        Leftover,
        /// (which of the plan's `Collect` steps, time when the command began, time now).
        /// What follows lies in that folder.
        Collect,
        /// (mode, time), and a name. Unless the reply is `Closed`, what follows lies in that
        /// folder, until `Leave`.
        Enter,
        Leave,
        /// (mode, time, inode number if it has several names), and a name. Unless the reply is
        /// `Closed`, `Data` follows, then `Close`.
        File,
        /// The reply may be `Closed`.
        Data,
        Close,
        /// (mode, time), and a name, a NUL and a target.
        Symlink,
        /// The reply has (1 if the kernel has printed anything since the last of these).
        Heard,
        /// (exit status, bytes of input that the command left unread).
        Exit,
    }
}

codes! {
    /// vmm's answers.
    Reply from 0x100 {
        Done,
        /// Data for standard input, or none at its end.
        Input,
        /// (number, 1 if the command is not over until its whole process group is).
        Signal,
        /// (rows, columns).
        Resize,
        /// PMIs come so fast that the guest gets nothing done.
        Storm,
        /// vmm wants no more of that stream, file or folder.
        Closed,
    }
}

codes! {
    /// In the plan, a step is its code as one byte, then [`OPERANDS`] NUL-terminated strings.
    /// Those that it does not use are empty, and numbers are in decimal.
    Step from 1 {
        /// Path, mode. This and the next three replace anything else of that name.
        Folder,
        /// Path, mode, size.
        File,
        /// Path, mode, device number.
        Node,
        /// Target, path.
        Symlink,
        /// Path. Gives it `FILE_TIME`.
        Stamp,
        /// Path, user, group.
        Own,
        /// Source, target, type, options. A missing target is made, as a folder.
        Mount,
        /// Source, target. A missing target is made, as a folder.
        Bind,
        /// Target, options: new options for a mounted file system.
        Remount,
        /// Target.
        MakeReadOnly,
        /// Target.
        Unmount,
        /// Path, text.
        Write,
        /// Path, text.
        Append,
        /// The path of a setting, and the least that its first number may be.
        Raise,
        /// The path of a setting. If it is 1, it is made 0 until `Resume`.
        Suspend,
        Resume,
        /// Path.
        LoadModule,
        /// Brings the loopback interface up.
        Loopback,
        /// Fails if the kernel has no futexes.
        Futex,
        /// Path. Fails if there is no such file.
        Find,
        /// The seconds since 1970 and the nanoseconds when the TSC read zero, and its rate in Hz.
        /// With a rate of 0, they are those of now.
        SetDate,
        /// Path.
        ChangeDirectory,
        /// The path of the command's program. From here on the steps only describe the command.
        Program,
        /// Its next argument, from the zeroth on.
        Argument,
        /// `NAME=VALUE`.
        Variable,
        /// Three bytes: the [`Stream`] for standard input, output and error.
        Streams,
        /// The user and the group that it runs as, if not root's.
        User,
        /// The number of CPUs, if it is to be counted as [`profile`] says.
        Profile,
        /// The folder and the name of a file that may be a perf recording when it has ended.
        Recording,
        /// A folder that may then hold some, and how many levels to look in.
        Recordings,
        /// It may leave data on its way to a share or a disk.
        Sync,
        /// The path of a folder to search for a `Leftover`.
        Search,
        /// The path of a folder to send back.
        Collect,
    }
}

pub const OPERANDS: usize = 4;

codes! {
    /// What one of the command's standard streams is.
    Stream from 1 {
        Pipe,
        Socket,
        /// /dev/null.
        Null,
        /// The session's one pseudo-terminal.
        Terminal,
        /// For standard error: the same file as standard output.
        Merged,
    }
}
