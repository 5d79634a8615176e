//! What an attempt leaves for the next when a step cannot go on.

use super::{Attempt, Hold, Stage};
use crate::journal::Closing;
use crate::tenure::Topic;
use crate::view::Waiting;
use crate::work::digest;

impl Attempt<'_> {
    /// The stage at which the next attempt begins.
    pub(super) fn pause(&self, stage: Stage, hold: &Hold) -> Stage {
        let (journal, unsaved) = (&self.tenure.journal, &mut self.tenure.tally.borrow_mut().unsaved);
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
            self.listen(Topic::Settled(digest(&intent.volume)));
        }
        let is_parked = hold.waiting == Waiting::Parked;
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
        let other = journal.open_for(&self.uid).and_then(|(ticket, _)| journal.marks(&ticket));
        if other.is_some_and(|marks| marks.parked.is_none() || !is_parked) {
            self.tenure.claims.wake(self.uid.clone());
        }
        Stage::Examine
    }
}
