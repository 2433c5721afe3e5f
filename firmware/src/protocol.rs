//! What vmm and its Linux init say to each other. Both are compiled from this file.
//!
//! vmm leaves a plan of [`Step`]s in the initramfs. Everything else goes through a mailbox: a
//! [`Header`] page and a few data pages of init's own memory, which vmm reads and writes in place.
//! The serial console carries only single bytes that say "look", so the guest needs no other
//! driver. Init always speaks first, and vmm answers before the guest's next instruction.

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

/// Where the initramfs holds the plan.
pub const PLAN: &CStr = c"/.vmm/plan";
/// Where it holds a node for the serial port, out of reach of later mounts.
pub const SERIAL_PORT: &CStr = c"/.vmm/ttyS0";
/// The time of every file in it, in seconds since 1970.
pub const FILE_TIME: u32 = 1_000_000_000;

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
    /// The mailbox holds a reply.
    pub const ANSWERED: u8 = b'.';
    /// A `Poll` would find something.
    pub const ATTENTION: u8 = b'!';
}

pub const PAGE: usize = 4096;
pub const DATA_PAGES: usize = 16;
/// The most data in one message, which is what a Linux pipe holds.
pub const CAPACITY: usize = DATA_PAGES * PAGE;

#[repr(C)]
pub struct Header {
    /// A [`Request`] or a [`Reply`]. It is written last.
    pub kind: u32,
    /// The number of bytes in the data pages.
    pub length: u32,
    pub values: [u32; 2],
    /// The page frame number of each data page.
    pub frames: [u64; DATA_PAGES],
}

codes! {
    /// Init's messages. `values` are listed in brackets.
    Request from 1 {
        /// (index in the plan, errno). vmm decides whether the machine goes on.
        StepFailed,
        /// (errno). Init cannot go on, and the data says what it was trying to do.
        Failed,
        /// The command is about to start. The reply is `Resize` if it gets a terminal.
        Starting,
        /// (errno). The command could not be executed.
        NotExecuted,
        /// (1 if there is room for input). Asks for `Input`, `Signal` or `Resize`.
        Poll,
        /// (1 for standard output, 2 for standard error), and data. The reply may be `Closed`.
        Output,
        /// (which of the plan's `Collect` steps). What follows lies in that folder.
        Collect,
        /// (mode), and a name. What follows lies in that folder, until `Leave`.
        Enter,
        Leave,
        /// (mode, 1 if its time is still `FILE_TIME`), and a name. `Data` follows, then `Close`.
        File,
        Data,
        Close,
        /// A name, a NUL and a target.
        Symlink,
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
        /// (number) of a signal for the command.
        Signal,
        /// (rows, columns).
        Resize,
        /// Nobody reads that stream any more.
        Closed,
    }
}

codes! {
    /// In the plan, a step is its code as one byte, then [`OPERANDS`] NUL-terminated strings.
    /// Those that it does not use are empty.
    Step from 1 {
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
        /// Target, path.
        Symlink,
        /// Path, text.
        Write,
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
        SetDate,
        /// Path.
        ChangeDirectory,
        /// The path of the command's program.
        Program,
        /// Its next argument, from the zeroth on.
        Argument,
        /// `NAME=VALUE`.
        Variable,
        /// Three bytes: the [`Stream`] for standard input, output and error.
        Streams,
        /// The path of a folder to send back when the command has ended.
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
