//! A volume that may exist though its intent is closed. It ends up accounted for by a PV, or named in a warning.

use tracing::warn;

use super::Attempt;
use super::pin::Pin;
use crate::model::Pv;

impl Attempt<'_> {
    /// A claim that is still waiting will most likely get that very volume, so the full warning is held back.
    pub(super) fn lose_sight_of(&mut self, pin: &Pin, cause: &str) {
        let intent = &pin.intent;
        warn!(volume = intent.volume, claim = %intent.claim, cause, "A volume may be orphaned unless its claim gets it");
        self.memory.unaccounted = Some(intent.clone());
        if self.require(&self.cx.watchers.claims).is_ok() && !self.is_wanted() {
            self.write_off(cause);
        }
    }

    /// The claim has this PV, which may be the volume that we had lost sight of.
    pub(super) fn account_for(&mut self, volume: &Pv) {
        self.memory.unaccounted.take_if(|intent| self.clients.ownership.fulfils(volume, intent));
    }

    /// No further request will return the volume that we had lost sight of, if there is one.
    pub(super) fn write_off(&mut self, cause: &str) {
        if let Some(intent) = self.memory.unaccounted.take() {
            self.clients.warn_of_orphan(&intent, cause);
        }
    }
}
