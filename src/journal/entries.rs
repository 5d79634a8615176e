//! The intents that this process knows of, stored or not, and how a page's contents change them. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use tokio::time::Instant;

use super::entry::{Closing, Entry, IntentId};
use super::page::{IntentStatus, PackedSegments, Record};
use crate::plan::intent::Intent;

const LONGEST_PARKING_NOTE: usize = 200;

#[derive(Debug)]
pub enum Notice {
    /// An intent that another process wrote, or also acted on, now needs our attention.
    Adopted(Rc<Intent>),
    Gone(Rc<Intent>),
    /// The journal has come into use or gone out of it.
    Availability,
}

/// How a page's contents came to be known.
#[derive(Clone, Copy, PartialEq)]
pub enum Sight {
    /// Our own write, which also rules out that an earlier one of unknown outcome may still land.
    Written,
    Read,
    /// Read, from a page that was deleted, restored or set back: what it lacks was not closed by anyone.
    Replaced,
}

#[derive(Default)]
pub struct Entries {
    map: BTreeMap<IntentId, Entry>,
    notices: Vec<Notice>,
}

impl Entries {
    pub fn get(&self, ticket: &IntentId) -> Option<&Entry> {
        self.map.get(ticket)
    }

    pub fn get_open(&self, ticket: &IntentId) -> Option<&Entry> {
        self.get(ticket).filter(|entry| entry.is_open())
    }

    pub fn get_mut(&mut self, ticket: &IntentId) -> Option<&mut Entry> {
        self.map.get_mut(ticket)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Entry> {
        self.map.values()
    }

    pub fn iter_open(&self) -> impl Iterator<Item = &Entry> {
        self.iter().filter(|entry| entry.is_open())
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.map.values_mut()
    }

    pub fn of_claim(&self, uid: &str) -> impl Iterator<Item = &Entry> {
        self.map.range(IntentId::all_of(uid)).map(|(_, entry)| entry)
    }

    pub fn notify(&mut self, notice: Notice) {
        self.notices.push(notice);
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    pub fn open(&mut self, intent: Rc<Intent>, id: u32, now: i64) -> IntentId {
        let segments = intent.placement.as_ref().map(|placement| {
            let mut known = self.iter().filter_map(|entry| entry.record.segments.as_ref()).take(256);
            let same = known.find(|segments| segments.terms == placement.requisite).cloned();
            same.unwrap_or_else(|| Rc::new(PackedSegments::new(placement.requisite.clone())))
        });
        let record = Record { id, opened: now, intent, status: IntentStatus::default(), segments };
        let ticket = IntentId::of(&record);
        self.map.insert(ticket.clone(), Entry::new(record));
        ticket
    }

    /// Takes over an outcome that an earlier spell as leader could not store.
    pub fn carry(&mut self, mut record: Record) {
        (record.status.suspect, record.status.shared) = (true, true);
        self.notices.push(Notice::Adopted(record.intent.clone()));
        self.map.insert(IntentId::of(&record), Entry { sent: true, ..Entry::new(record) });
    }

    pub fn close(&mut self, ticket: &IntentId, closing: Closing, due: Instant) {
        match self.map.get_mut(ticket) {
            Some(entry) if entry.may_be_made_again(closing) => {
                self.notices.push(Notice::Adopted(entry.record.intent.clone()));
            }
            Some(entry) if entry.page.is_some() => entry.closing = Some((closing, due)),
            _ => self.remove(ticket),
        }
    }

    pub fn park(&mut self, ticket: &IntentId, cause: Option<&str>) {
        if let Some(entry) = self.map.get_mut(ticket) {
            let shortened =
                |cause: &str| cause.get(..cause.floor_char_boundary(LONGEST_PARKING_NOTE)).map(Into::into);
            entry.record.status.parked = cause.and_then(shortened);
        }
    }

    fn remove(&mut self, ticket: &IntentId) {
        self.notices.extend(self.map.remove(ticket).map(|entry| Notice::Gone(entry.record.intent)));
    }

    /// Frees the intents of a page that must not be written.
    pub fn evict(&mut self, page: usize) {
        self.iter_mut()
            .filter(|entry| entry.page == Some(page) && entry.is_open())
            .for_each(|entry| entry.page = None);
        self.merge(page, Vec::new(), Sight::Written, false);
    }

    /// A write was refused, so the intents that it alone had need no closing there, and may go to another page.
    pub fn unplace(&mut self, page: usize) {
        let mut closed = Vec::new();
        for (ticket, entry) in
            self.map.iter_mut().filter(|(_, entry)| entry.page == Some(page) && entry.stored.is_none())
        {
            entry.page = None;
            closed.extend((!entry.is_open()).then(|| ticket.clone()));
        }
        closed.iter().for_each(|ticket| self.remove(ticket));
    }

    /// Another writer has been at work, and knew nothing of the intents that we have not stored. It may have served
    /// their claims, or be about to. Nor did it know of the closings that we have not stored.
    pub fn note_company(&mut self, is_elected: bool, now: Instant) {
        for entry in self.map.values_mut().filter(|entry| !is_elected && entry.stored.is_some()) {
            if entry.closing.take_if(|(closing, _)| *closing == Closing::Deleted).is_some() {
                self.notices.push(Notice::Adopted(entry.record.intent.clone()));
            }
        }
        let mut withdrawn = Vec::new();
        for (ticket, entry) in self.map.iter_mut().filter(|(_, entry)| entry.is_open()) {
            entry.contested |= !is_elected;
            match (&entry.stored, entry.sent) {
                (Some(_), _) => {}
                (None, true) => entry.record.status.suspect = true,
                (None, false) => withdrawn.push(ticket.clone()),
            }
        }
        withdrawn.iter().for_each(|ticket| self.close(ticket, Closing::NothingMade, now));
    }

    pub fn suspect_page(&mut self, page: usize) {
        for entry in self.iter_mut().filter(|entry| entry.page == Some(page) && entry.stored.is_some()) {
            entry.record.status.suspect = true;
        }
    }

    /// Merges in what a page holds. `doubt_strangers` makes suspect the intents that are new to us.
    pub fn merge(&mut self, page: usize, records: Vec<Record>, sight: Sight, doubt_strangers: bool) {
        if sight == Sight::Replaced {
            self.suspect_page(page);
        }
        let present: BTreeSet<IntentId> = records.iter().map(IntentId::of).collect();
        let mut ended = Vec::new();
        for (ticket, entry) in &mut self.map {
            entry.needs_rewrite &= !(sight == Sight::Written && present.contains(ticket));
            if entry.page != Some(page) || present.contains(ticket) {
                continue;
            }
            let closed_by_another = entry.stored.take().is_some() && sight == Sight::Read;
            if closed_by_another || !entry.is_open() && sight == Sight::Written {
                ended.push(ticket.clone());
            }
        }
        ended.iter().for_each(|ticket| self.remove(ticket));
        records.into_iter().for_each(|record| self.merge_record(page, record, doubt_strangers));
    }

    fn merge_record(&mut self, page: usize, record: Record, doubt_stranger: bool) {
        let (ticket, stored) = (IntentId::of(&record), record.status.clone());
        if !self.map.contains_key(&ticket) {
            self.notices.push(Notice::Adopted(record.intent.clone()));
        }
        let entry = self.map.entry(ticket).or_insert_with(|| {
            let status = IntentStatus { suspect: doubt_stranger, shared: true, ..stored.clone() };
            Entry::new(Record { status, ..record })
        });
        let status = &mut entry.record.status;
        (status.suspect, status.shared) = (status.suspect || stored.suspect, status.shared || stored.shared);
        // The reason for parking is only for show: two writers must not fight over it.
        if entry.stored.as_ref().is_some_and(|before| before.parked == status.parked) {
            if status.parked.is_some() && stored.parked.is_none() {
                self.notices.push(Notice::Adopted(entry.record.intent.clone()));
            }
            status.parked.clone_from(&stored.parked);
        }
        if status.shared && entry.closing.take_if(|(closing, _)| *closing == Closing::NothingMade).is_some() {
            self.notices.push(Notice::Adopted(entry.record.intent.clone()));
        }
        (entry.page, entry.stored, entry.homeless) = (Some(page), Some(stored), false);
    }
}
