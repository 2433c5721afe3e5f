//! An x86-64 system CPU in software that stops on an exact instruction.
