//! What is wrong right now, as each part of the sidecar sees it.

use std::cell::RefCell;
use std::collections::BTreeMap;

use tokio::sync::Notify;
use tokio::sync::futures::Notified;

#[derive(Default)]
pub struct Health {
    conditions: RefCell<BTreeMap<&'static str, Condition>>,
    changed: Notify,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Condition {
    /// The sidecar cannot do its job.
    NotReady(String),
    /// It works, with less than it promises.
    Degraded(String),
}

impl Health {
    pub fn set(&self, part: &'static str, condition: Option<Condition>) {
        let mut conditions = self.conditions.borrow_mut();
        if conditions.get(part) == condition.as_ref() {
            return;
        }
        match condition {
            Some(condition) => conditions.insert(part, condition),
            None => conditions.remove(part),
        };
        self.changed.notify_waiters();
    }

    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    pub fn faults(&self) -> Vec<String> {
        self.lines(|condition| matches!(condition, Condition::NotReady(_)))
    }

    pub fn notes(&self) -> Vec<String> {
        self.lines(|condition| matches!(condition, Condition::Degraded(_)))
    }

    fn lines(&self, wanted: fn(&Condition) -> bool) -> Vec<String> {
        let conditions = self.conditions.borrow();
        let chosen = conditions.iter().filter(|(_, condition)| wanted(condition));
        chosen
            .map(|(part, Condition::NotReady(text) | Condition::Degraded(text))| format!("{part}: {text}"))
            .collect()
    }
}
