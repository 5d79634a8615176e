//! What a page that has been read means: for its intents, for their custody, and about other writers.

use tokio::time::Instant;

use super::{Ledger, Seen, Slot};
use crate::cluster::election::Epoch;
use crate::journal::custody;
use crate::journal::entries::Sight;
use crate::journal::page::{MOST_PAGES, Page, Unusable};
use crate::model::Lease;

/// What a read has shown, beyond the intents.
#[derive(Debug, PartialEq)]
pub enum Finding {
    Nothing,
    /// Someone else has written since we last looked.
    Company,
    Unusable(Unusable),
    Successor(Epoch),
}

impl Ledger {
    pub fn read(&mut self, index: usize, lease: Option<Lease>, now: Instant, wall: i64) -> Finding {
        let finding = self.compare(index, lease, wall);
        if finding == Finding::Company {
            self.entries.note_company(self.epoch.is_some(), now);
        }
        finding
    }

    fn compare(&mut self, index: usize, lease: Option<Lease>, wall: i64) -> Finding {
        let Some(slot) = self.slots.get_mut(index) else { return Finding::Nothing };
        slot.is_current = true;
        let Some(lease) = lease else { return self.lose(index, Seen::Absent) };
        if let Seen::Page(before, header) = &slot.seen
            && before.metadata.resource_version == lease.metadata.resource_version
        {
            if !custody::is_unbroken(header, self.epoch.as_ref(), wall) {
                self.entries.suspect_page(index);
            }
            return Finding::Nothing;
        }
        match Page::read(&lease) {
            Ok(page) if page.header.owner == self.owner => self.absorb(index, lease, page, wall),
            Ok(_) => self.lose(index, Seen::Unusable(Unusable::Foreign)),
            Err(cause) => self.lose(index, Seen::Unusable(cause)),
        }
    }

    fn absorb(&mut self, index: usize, lease: Lease, Page { header, records }: Page, wall: i64) -> Finding {
        let Some(slot) = self.slots.get_mut(index) else { return Finding::Nothing };
        let uid = lease.metadata.uid.as_deref();
        let continues = match &slot.seen {
            Seen::Page(before, old) => before.metadata.uid.as_deref() == uid && header.writes >= old.writes,
            _ => true,
        };
        let is_original = continues && custody::is_original(&header, uid);
        if let Some(successor) = custody::successor(&header, self.epoch.as_ref(), slot.stamped && is_original)
        {
            return Finding::Successor(successor.clone());
        }
        let sight = if is_original { Sight::Read } else { Sight::Replaced };
        self.entries.merge(index, records, sight, self.worked_blind);
        if !is_original || !custody::is_unbroken(&header, self.epoch.as_ref(), wall) {
            self.entries.suspect_page(index);
        }

        // What we began before reading any page may overlap with what its last writer did.
        let is_first_sight =
            matches!(slot.seen, Seen::Never) && (index > 0 || !self.entries.iter().any(|entry| entry.sent));
        slot.stamped &= is_original;
        let counted = if index == 0 { header.pages } else { 0 };
        slot.seen = Seen::Page(Box::new(lease), header);
        // Without the first page the count is lost, so the others are looked for one by one.
        self.grow_to(if self.count_is_lost() { index + 2 } else { counted });
        if is_first_sight { Finding::Nothing } else { Finding::Company }
    }

    /// The page is gone or unreadable. Its intents live on in memory, and are written again where there is room.
    fn lose(&mut self, index: usize, seen: Seen) -> Finding {
        let Some(slot) = self.slots.get_mut(index) else { return Finding::Nothing };
        let finding = match (&slot.seen, &seen) {
            (Seen::Unusable(before), Seen::Unusable(cause)) if before == cause => Finding::Nothing,
            (_, Seen::Unusable(cause)) => Finding::Unusable(cause.clone()),
            (Seen::Page(..), _) => Finding::Company,
            _ => Finding::Nothing,
        };
        let is_unusable = matches!(seen, Seen::Unusable(_));
        let was_looked_for = !is_unusable && matches!(slot.seen, Seen::Never);
        (slot.seen, slot.stamped) = (seen, false);
        self.entries.merge(index, Vec::new(), Sight::Replaced, false);
        if is_unusable {
            self.entries.evict(index);
        }
        if was_looked_for && index == 0 {
            self.grow_to(2);
        } else if was_looked_for && index + 1 == self.slots.len() && self.count_is_lost() {
            self.slots.pop();
        }
        finding
    }

    fn count_is_lost(&self) -> bool {
        matches!(self.slots.first(), Some(Slot { seen: Seen::Absent, .. }))
    }

    fn grow_to(&mut self, pages: usize) {
        self.slots.resize_with(pages.clamp(self.slots.len(), MOST_PAGES), Slot::default);
    }
}
