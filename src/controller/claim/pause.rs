//! What an attempt leaves for the next when a step cannot go on.

use super::{Attempt, Hold, Stage};
use crate::controller::context::Trigger;
use crate::journal::Closing;
use crate::model::Reason;
use crate::runtime::digest;

impl Attempt<'_> {
    /// The stage at which the next attempt begins.
    pub(super) fn pause(&self, stage: Stage, hold: &Hold) -> Stage {
        let (journal, unsaved) = (&self.cx.journal, &mut self.cx.stats.borrow_mut().unsaved);
        unsaved.remove(&self.uid);
        let stage = match stage {
            // A request is pinned only from its first sending. Until then it should follow the claim.
            Stage::Record(pin) | Stage::Call(pin) if !pin.is_sent() => {
                journal.close(&pin.ticket, Closing::NothingMade);
                Stage::Examine
            }
            // The volume may be gone, and its id another's, so the driver is asked again first.
            Stage::Discard(pin, ..) => Stage::Call(pin),
            stage => stage,
        };
        if let Some(intent) = stage.intent() {
            self.wake_on(Trigger::Settled(digest(&intent.volume)));
        }
        let is_parked = hold.waiting == Reason::Parked;
        match stage {
            Stage::Record(_) | Stage::Call(_) if !is_parked => return stage,
            Stage::Save(..) if !is_parked => {
                unsaved.insert(self.uid.clone());
                return stage;
            }
            Stage::Recover(..) if !is_parked => return Stage::Examine,
            _ => {}
        }
        // Pods that overlapped can leave one claim two intents.
        let other = journal.open_for(&self.uid).and_then(|(ticket, _)| journal.status(&ticket));
        if other.is_some_and(|status| status.parked.is_none() || !is_parked) {
            self.cx.claims.wake(self.uid.clone());
        }
        Stage::Examine
    }
}
