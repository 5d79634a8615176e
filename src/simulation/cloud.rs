//! The disks, which outlive every restart of the driver.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use crate::runtime::Signal;

#[derive(Default)]
pub struct Cloud {
    /// By id.
    pub disks: RefCell<BTreeMap<String, Disk>>,
    pub restarts: Cell<u32>,
    pub restarted: Signal,
}

#[derive(Clone, Debug)]
pub struct Disk {
    pub name: String,
    pub zone: String,
    /// The handle of the snapshot or disk that it is filled from.
    pub source: Option<String>,
    pub is_too_small: bool,
    /// Still being made. As CSI requires, other calls for it are aborted meanwhile.
    pub is_busy: bool,
    /// Some sidecar has been told its id.
    pub is_reported: bool,
    /// It has had a PV with the policy Retain.
    pub is_kept: bool,
}

impl Cloud {
    pub fn restart(&self) {
        self.restarts.set(self.restarts.get() + 1);
        self.restarted.raise();
    }
}
