//! The programs that vmm runs inside its guests.
