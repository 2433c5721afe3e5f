//! What the user should be told about the guest's use of the PMU, once each.

use std::collections::VecDeque;
use std::fmt;

use crate::ds::{Buffer, Loss};
use crate::events::Code;
use crate::model::Model;
use crate::trace::Failure;

/// A guest that tries every event select must not flood the log.
const MOST_EVENTS: usize = 64;

/// A message for the user, by way of [`Display`](fmt::Display). A PMU gives each one once. With
/// several processors, keep a set of those already shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Notice(Subject);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Subject {
    Unsupported(Model, Code),
    MoreUnsupported,
    Lost(Buffer, Loss),
    TraceStopped(Failure),
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Subject::Unsupported(model, code) => {
                write!(f, "the {model} event ")?;
                if let Some(family) = model.spec().events.family(code) {
                    write!(f, "{family} ")?;
                }
                write!(f, "{code} is not supported and counts 0")
            }
            Subject::MoreUnsupported => {
                f.write_str("further unsupported events also count 0, and will not be named")
            }
            Subject::Lost(buffer, loss) => write!(f, "{buffer} records were lost: {loss}"),
            Subject::TraceStopped(failure) => write!(f, "Processor Trace has stopped: {failure}"),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Notices {
    given: Vec<Subject>,
    waiting: VecDeque<Notice>,
}

impl Notices {
    pub fn unsupported(&mut self, model: Model, code: Code) {
        let subject = Subject::Unsupported(model, code);
        let room = self.given.len() < MOST_EVENTS || self.given.contains(&subject);
        self.give(if room { subject } else { Subject::MoreUnsupported });
    }

    pub fn lost(&mut self, buffer: Buffer, loss: Loss) {
        self.give(Subject::Lost(buffer, loss));
    }

    pub fn trace_stopped(&mut self, failure: Failure) {
        self.give(Subject::TraceStopped(failure));
    }

    pub fn take(&mut self) -> Option<Notice> {
        self.waiting.pop_front()
    }

    fn give(&mut self, subject: Subject) {
        if !self.given.contains(&subject) {
            self.given.push(subject);
            self.waiting.push_back(Notice(subject));
        }
    }
}
