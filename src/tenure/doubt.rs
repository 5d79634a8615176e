//! When a claim that the view shows as unbound may in truth have had a volume, which someone has kept.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use super::Tenure;
use crate::model::Volume;
use crate::plan::disk::Disk;
use crate::work::digest;

/// Far longer than a watch can lag without being found dead.
const SPAN: Duration = Duration::from_mins(15);

#[derive(Default)]
pub struct Doubt {
    raised: Cell<Option<Instant>>,
    /// Digests of the disks whose PVs were removed without them, while some intent was open.
    kept_disks: RefCell<BTreeSet<u64>>,
}

impl Doubt {
    pub fn raise(&self) {
        self.raised.set(Some(Instant::now()));
    }

    pub fn was_kept(&self, disk: &Disk) -> bool {
        self.kept_disks.borrow().contains(&digest(&disk.name))
    }
}

impl Tenure {
    /// If so, a claim is read afresh before anything is done for it.
    pub fn doubts_its_view(&self) -> bool {
        !self.feeds.claims.is_current()
            || self.doubt.raised.get().is_some_and(|raised| raised.elapsed() < SPAN)
            || self.journal.may_have_had_company(SPAN)
    }

    /// A PV is gone and its disk is not, so no open request that returns that disk may delete it.
    pub(super) fn note_kept(&self, volume: &Volume) {
        let Some(disk) = Disk::of_volume(&self.base.profile.name, volume) else { return };
        self.doubt.raise();
        self.journal.suspect_all_for(&volume.metadata.name);
        let mut kept = self.doubt.kept_disks.borrow_mut();
        if self.journal.is_loading() || self.journal.any_open(|_| true) {
            kept.insert(digest(&disk.name));
        } else {
            kept.clear();
        }
    }
}
