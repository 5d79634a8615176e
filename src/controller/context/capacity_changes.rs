//! News for capacity tracking: where the driver's free space may have changed. Repeated news takes no more room.

use std::cell::RefCell;
use std::collections::BTreeSet;

use crate::model::Pv;
use crate::plan::affinity;
use crate::plan::topology::Segment;
use crate::runtime::Signal;

#[derive(Default)]
pub struct CapacityChanges {
    /// Nothing is noted unless someone will read it.
    is_tracked: bool,
    classes: RefCell<BTreeSet<String>>,
    segments: RefCell<BTreeSet<Segment>>,
    noted: Signal,
    /// A class or a node has changed, or the state of a watcher.
    pub layout_changed: Signal,
}

impl CapacityChanges {
    pub fn new(is_tracked: bool) -> Self {
        Self { is_tracked, ..Self::default() }
    }

    /// A volume has been made or deleted. Without node affinity it could be anywhere.
    pub fn note_volume(&self, volume: &Pv) {
        match volume.affinity_terms() {
            Some(terms) if self.is_tracked => {
                self.segments.borrow_mut().extend(affinity::segments(terms));
                self.noted.raise();
            }
            _ => self.note_class(volume.class_name()),
        }
    }

    pub fn note_class(&self, class: &str) {
        if self.is_tracked {
            self.classes.borrow_mut().insert(class.into());
            self.noted.raise();
        }
    }

    /// Waits for news, and takes it: the classes and the segments concerned.
    pub async fn changes(&self) -> (BTreeSet<String>, BTreeSet<Segment>) {
        self.noted.until(|| !(self.classes.borrow().is_empty() && self.segments.borrow().is_empty())).await;
        (self.classes.take(), self.segments.take())
    }
}
