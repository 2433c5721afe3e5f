//! The console of a guest that runs none of our code: bytes out, and bytes in.

use std::sync::{Arc, Mutex};

use super::feed::Feed;
use super::kernel_log::KernelLog;
use crate::host::Console;

pub struct Plain {
    log: Arc<Mutex<KernelLog>>,
    feed: Feed,
    /// Whether the guest has yet asked for input. Until then, Ctrl-C is vmm's.
    listening: bool,
    /// Whether it has a use for keys such as Ctrl-C.
    raw: bool,
}

impl Plain {
    pub fn new(log: Arc<Mutex<KernelLog>>, feed: Feed, raw: bool) -> Self {
        Self { log, feed, listening: false, raw }
    }
}

impl Console for Plain {
    fn transmit(&mut self, byte: u8) {
        self.log.lock().unwrap().push(byte);
    }

    fn receive(&mut self) -> Option<u8> {
        if !std::mem::replace(&mut self.listening, true) {
            self.feed.greet(self.raw);
        }
        self.feed.watch_keys();
        self.feed.is_ready().then(|| self.feed.take(1).next())?
    }
}
