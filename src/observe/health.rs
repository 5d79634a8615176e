//! What is wrong right now, as each part of the sidecar sees it.

use std::cell::RefCell;
use std::collections::BTreeMap;

use tokio::sync::Notify;
use tokio::sync::futures::Notified;

#[derive(Default)]
pub struct Health {
    concerns: RefCell<BTreeMap<&'static str, Concern>>,
    changed: Notify,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Concern {
    /// The sidecar cannot do its job.
    Fault(String),
    /// It works, with less than it promises.
    Note(String),
}

impl Health {
    pub fn set(&self, part: &'static str, concern: Option<Concern>) {
        let mut concerns = self.concerns.borrow_mut();
        if concerns.get(part) == concern.as_ref() {
            return;
        }
        match concern {
            Some(concern) => concerns.insert(part, concern),
            None => concerns.remove(part),
        };
        self.changed.notify_waiters();
    }

    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    pub fn faults(&self) -> Vec<String> {
        self.lines(|concern| matches!(concern, Concern::Fault(_)))
    }

    pub fn notes(&self) -> Vec<String> {
        self.lines(|concern| matches!(concern, Concern::Note(_)))
    }

    fn lines(&self, wanted: fn(&Concern) -> bool) -> Vec<String> {
        let concerns = self.concerns.borrow();
        let chosen = concerns.iter().filter(|(_, concern)| wanted(concern));
        chosen.map(|(part, Concern::Fault(text) | Concern::Note(text))| format!("{part}: {text}")).collect()
    }
}
