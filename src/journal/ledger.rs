//! The pages as last seen, and the next read or write that they need. Pure: times come in as arguments.

use tokio::time::Instant;

use super::custody::{self, TENDING_PERIOD};
use super::entries::{Entries, Sight};
use super::page::{Header, MOST_PAGES, Page, Unusable};
use super::room::Load;
use crate::cluster::election::{Epoch, blank_lease};
use crate::cluster::lease_names::Owner;
use crate::model::{Key, Lease};

pub enum Step {
    Read(usize),
    Write(usize),
    /// The first page is unusable, or some page has a newer format.
    Blocked(String),
    /// Until then, or until an intent changes.
    Rest(Option<Instant>),
}

#[derive(Default)]
struct Slot {
    seen: Seen,
    /// False after a failed write, and when it is time to look for another writer's changes.
    is_current: bool,
    /// We have updated this Lease ourselves.
    stamped: bool,
}

#[derive(Default)]
enum Seen {
    #[default]
    Never,
    Absent,
    Unusable(Unusable),
    Page(Box<Lease>, Header),
}

/// What a read has shown, beyond the intents.
#[derive(Debug, PartialEq)]
pub enum Finding {
    Nothing,
    /// Someone else has written since we last looked.
    Company,
    Unusable(Unusable),
    Successor(Epoch),
}

pub struct Ledger {
    owner: Owner,
    namespace: String,
    epoch: Option<Epoch>,
    slots: Vec<Slot>,
    last_written: usize,
    pub entries: Entries,
    /// We have let a kept PV go without asking the journal, as a sidecar without one would.
    pub worked_blind: bool,
}

impl Ledger {
    pub fn new(owner: Owner, namespace: String, epoch: Option<Epoch>) -> Self {
        let slots = vec![Slot::default()];
        Self {
            owner,
            namespace,
            epoch,
            slots,
            last_written: 0,
            entries: Entries::default(),
            worked_blind: false,
        }
    }

    pub fn key(&self, index: usize) -> Key {
        Key::new(&self.namespace, self.owner.page(index))
    }

    pub fn distrust(&mut self, index: Option<usize>) {
        let chosen =
            self.slots.iter_mut().enumerate().filter(|(each, _)| index.is_none_or(|index| index == *each));
        chosen.for_each(|(_, slot)| slot.is_current = false);
    }

    pub fn is_current(&self) -> bool {
        self.slots.iter().all(|slot| slot.is_current)
    }

    /// Every page has been read, and has our stamp if it exists.
    pub fn is_loaded(&self) -> bool {
        self.slots.iter().enumerate().all(|(index, slot)| match slot.seen {
            Seen::Never => false,
            Seen::Absent | Seen::Unusable(_) => index > 0,
            Seen::Page(..) => slot.stamped,
        })
    }

    pub fn unusable_pages(&self) -> impl Iterator<Item = (usize, &Unusable)> {
        self.slots.iter().enumerate().filter_map(|(index, slot)| match &slot.seen {
            Seen::Unusable(cause) => Some((index, cause)),
            _ => None,
        })
    }

    pub fn next(&mut self, now: Instant, wall: i64) -> Step {
        if let Some(index) = self.slots.iter().position(|slot| !slot.is_current) {
            return Step::Read(index);
        }
        let blocks = |(index, cause): &(usize, &Unusable)| *index == 0 || matches!(cause, Unusable::Newer(_));
        if let Some((index, cause)) = self.unusable_pages().find(blocks) {
            return Step::Blocked(format!("the Lease {} is left untouched: {cause}", self.key(index)));
        }
        if self.is_loaded() {
            // Every look reads every counted page. Without an election, another pod may be using them.
            if self.epoch.is_some() && self.entries.iter().len() == 0 {
                self.slots.truncate(1);
            }
            self.place_new_intents();
            if !self.is_current() {
                return self.next(now, wall);
            }
        }
        // The first page must count a page before any intent goes there.
        let counted = matches!(self.slots.first(), Some(Slot { seen: Seen::Page(_, header), .. }) if header.pages == self.slots.len());
        if !counted {
            return Step::Write(0);
        }

        let mut due: Vec<Option<Instant>> =
            self.slots.iter().map(|slot| slot.needs_stamp().then_some(now)).collect();
        for entry in self.entries.iter() {
            let Some((due, slot)) = entry.page.and_then(|page| due.get_mut(page).zip(self.slots.get(page)))
            else {
                continue;
            };
            let wanted = match (&slot.seen, entry.closing) {
                (Seen::Page(_, header), None) if !entry.is_unwritten() => {
                    let age = wall.abs_diff(header.tended);
                    now + TENDING_PERIOD.saturating_sub(std::time::Duration::from_secs(age))
                }
                (_, closing) => closing.map_or(now, |(_, due)| due),
            };
            *due = Some(due.map_or(wanted, |due| due.min(wanted)));
        }
        // In turn, so that a busy page starves no other.
        let mut turns = (1..=due.len()).map(|offset| (self.last_written + offset) % due.len());
        match turns.find(|index| due.get(*index).copied().flatten().is_some_and(|due| due <= now)) {
            Some(index) => Step::Write(index),
            None => Step::Rest(due.into_iter().flatten().min()),
        }
    }

    fn place_new_intents(&mut self) {
        if self.entries.iter().all(|entry| entry.page.is_some()) {
            return;
        }
        let usable = |slot: &Slot| (!matches!(slot.seen, Seen::Unusable(_))).then(Load::default);
        let mut loads: Vec<Option<Load>> = self.slots.iter().map(usable).collect();
        for entry in self.entries.iter().filter(|entry| entry.is_open()) {
            if let Some(Some(load)) = entry.page.and_then(|page| loads.get_mut(page)) {
                load.add(entry);
            }
        }
        let mut needs_page = false;
        for entry in self.entries.iter_mut().filter(|entry| entry.page.is_none()) {
            let mut pages =
                loads.iter_mut().enumerate().filter_map(|(index, load)| Some((index, load.as_mut()?)));
            if let Some((index, load)) = pages.find(|(_, load)| load.has_room_for(entry)) {
                load.add(entry);
                (entry.page, entry.homeless) = (Some(index), false);
            } else {
                entry.homeless = self.slots.len() == MOST_PAGES || !Load::default().has_room_for(entry);
                needs_page |= !entry.homeless;
            }
        }
        if needs_page {
            self.slots.push(Slot::default());
        }
    }

    /// What to write. A Lease is created empty, since only then is its UID known, and the right to update it.
    pub fn draft(&mut self, index: usize, wall: i64) -> (Lease, Page) {
        let (mut lease, writes) = match self.slots.get(index).map(|slot| &slot.seen) {
            Some(Seen::Page(lease, header)) => {
                if !custody::is_unbroken(header, self.epoch.as_ref(), wall) {
                    self.entries.suspect_page(index);
                }
                (Lease::clone(lease), header.writes)
            }
            _ => (blank_lease(&self.key(index)), 0),
        };
        let header = Header {
            owner: self.owner.clone(),
            uid: lease.metadata.uid.clone().unwrap_or_default(),
            tended: wall,
            writes: writes.saturating_add(1),
            epoch: self.epoch.clone(),
            pages: self.slots.len(),
        };
        let exists = lease.metadata.uid.is_some();
        let held = self.entries.iter().filter(|entry| exists && entry.page == Some(index) && entry.is_open());
        let page = Page { header, records: held.map(|entry| entry.record.clone()).collect() };
        page.write_to(&mut lease);
        self.last_written = index;
        (lease, page)
    }

    pub fn written(&mut self, index: usize, lease: Lease, page: Page) {
        let Some(slot) = self.slots.get_mut(index) else { return };
        slot.stamped = matches!(slot.seen, Seen::Page(..));
        slot.seen = Seen::Page(Box::new(lease), page.header);
        self.entries.merge(index, page.records, Sight::Written, false);
    }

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

impl Slot {
    fn needs_stamp(&self) -> bool {
        matches!(self.seen, Seen::Page(..)) && !self.stamped
    }
}
