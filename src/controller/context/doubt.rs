//! When a claim that the view shows as unbound may in truth have had a volume, which someone has kept.

use std::time::Duration;

use tokio::time::Instant;

use super::Context;
use crate::model::Pv;
use crate::plan::disk::VolumeHandle;
use crate::plan::guard::{MOMENT, is_provisioned};

/// Far longer than a watch can lag without being found dead.
const SPAN: Duration = Duration::from_mins(15);

impl Context {
    pub fn raise_doubt(&self) {
        self.doubted.set(Some(Instant::now()));
    }

    /// If so, a claim is read afresh before anything is done for it.
    pub fn doubts_its_view(&self) -> bool {
        let claims = &self.watchers.claims;
        !claims.is_current() && claims.silence().is_none_or(|silence| silence > MOMENT)
            || self.doubted.get().is_some_and(|raised| raised.elapsed() < SPAN)
            || self.journal.may_have_had_company(SPAN)
    }

    /// A PV is gone and its disk is not, so no open request that returns that disk may delete it.
    pub(super) fn note_kept(&self, volume: &Pv) {
        if VolumeHandle::of_volume(&self.clients.capabilities.name, volume).is_some() {
            self.raise_doubt();
            // A PV that was written by hand can have stood for any disk.
            self.journal
                .suspect_all(|intent| !is_provisioned(volume) || intent.volume == volume.metadata.name);
        }
    }
}
