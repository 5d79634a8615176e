//! What the users expect of their disks, shared with the driver so that it sees a wrongful deletion at once.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard};

#[derive(Clone, Default)]
pub struct Ledger(Arc<Mutex<Entries>>);

/// All by volume name, unless said otherwise.
#[derive(Default)]
pub struct Entries {
    /// Volumes of live claims, and retained ones.
    pub precious: BTreeSet<String>,
    /// The ids of disks whose retained PV the operator has deleted, meaning to keep the disk.
    pub kept: BTreeSet<String>,
    /// Precious volumes for which DeleteVolume was called.
    pub destroyed: BTreeSet<String>,
    /// Set once the driver is to behave.
    pub calm: bool,
}

impl Ledger {
    pub fn entries(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().expect("no panic under the ledger's lock")
    }
}

impl Entries {
    pub fn note_deletion(&mut self, id: &str) {
        let name = id.rsplit('/').next().unwrap_or(id);
        if self.precious.contains(name) {
            self.destroyed.insert(name.to_owned());
        }
    }
}
