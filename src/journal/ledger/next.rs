//! The next read or write that the pages need, and the page on which each new intent goes.

use std::time::Duration;

use tokio::time::Instant;

use super::{Ledger, Seen, Slot};
use crate::journal::custody::TENDING_PERIOD;
use crate::journal::page::{MOST_PAGES, Unusable};
use crate::journal::room::Load;

pub enum Step {
    Read(usize),
    Write(usize),
    /// The first page is unusable, or some page has a newer format.
    Blocked(String),
    /// Until then, or until an intent changes.
    Rest(Option<Instant>),
}

impl Ledger {
    pub fn next(&mut self, now: Instant, wall: i64) -> Step {
        if let Some(index) = self.slots.iter().position(|slot| !slot.is_current) {
            return Step::Read(index);
        }
        let blocks = |(index, cause): &(usize, &Unusable)| *index == 0 || matches!(cause, Unusable::Newer(_));
        if let Some((index, cause)) = self.unusable_pages().find(blocks) {
            return Step::Blocked(self.describe_unusable(index, cause));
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

        let due = self.writes_due(now, wall);
        // In turn, so that a busy page starves no other.
        let mut turns = (1..=due.len()).map(|offset| (self.last_written + offset) % due.len());
        match turns.find(|index| due.get(*index).copied().flatten().is_some_and(|due| due <= now)) {
            Some(index) => Step::Write(index),
            None => Step::Rest(due.into_iter().flatten().min()),
        }
    }

    /// By when each page should be written, if at all.
    fn writes_due(&self, now: Instant, wall: i64) -> Vec<Option<Instant>> {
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
                    now + TENDING_PERIOD.saturating_sub(Duration::from_secs(age))
                }
                (_, closing) => closing.map_or(now, |(_, due)| due),
            };
            *due = Some(due.map_or(wanted, |due| due.min(wanted)));
        }
        due
    }

    fn place_new_intents(&mut self) {
        if self.entries.iter().all(|entry| entry.page.is_some()) {
            return;
        }
        let usable = |slot: &Slot| (!matches!(slot.seen, Seen::Unusable(_))).then(Load::default);
        let mut loads: Vec<Option<Load>> = self.slots.iter().map(usable).collect();
        for entry in self.entries.iter_open() {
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
}

impl Slot {
    fn needs_stamp(&self) -> bool {
        matches!(self.seen, Seen::Page(..)) && !self.stamped
    }
}
