//! The intent journal: every request whose outcome is not settled, in memory and, where possible, in Leases.
//!
//! `Journal` is what the workers talk to. `scribe` does the reads and writes that `ledger` calls for.

pub mod custody;
mod entries;
mod entry;
mod ledger;
mod legacy;
mod packing;
pub mod page;
mod room;
mod scribe;
#[cfg(test)]
mod tests;
pub mod unconfirmed;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use self::entries::Entries;
pub use self::entries::Notice;
use self::entry::Entry;
pub use self::entry::{Closing, IntentId};
use self::ledger::Ledger;
pub use self::legacy::Legacy;
use self::page::{IntentStatus, Record};
use crate::cluster::election::Epoch;
use crate::cluster::lease_names::LeaseScope;
use crate::model::Reason;
use crate::model::config::JournalMode;
use crate::plan::intent::Intent;
use crate::plan::source::Source;
use crate::runtime::{Clock, Signal};

/// The name of the journal's concern in `Health`.
pub const HEALTH_PART: Reason = Reason::Journal;
/// A closing waits this long for a write to ride on.
const CLOSING_DELAY: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, PartialEq)]
pub enum Availability {
    Loading,
    InUse,
    /// Requests have failed for a while; the pages may be back any moment.
    Failing(String),
    /// Turned off, refused, unreadable, or failing for so long that every stored intent is suspect.
    Lost(String),
}

impl Availability {
    /// Why the journal is out of use, if it is.
    pub fn outage(&self) -> Option<&str> {
        match self {
            Self::Failing(cause) | Self::Lost(cause) => Some(cause),
            Self::Loading | Self::InUse => None,
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Custody {
    Stored,
    /// With the reason.
    InMemory(String),
    /// Another writer has closed the intent, or had stored one for that claim first.
    Gone,
}

pub struct Journal {
    ledger: RefCell<Ledger>,
    availability: RefCell<Availability>,
    clock: Clock,
    /// How many fresh looks at all pages have been asked for, and how many of those have been taken.
    looks_asked: Cell<u64>,
    looks_finished: Cell<u64>,
    failures: Cell<u64>,
    last_failure: Cell<Option<Instant>>,
    out_of_use_since: Cell<Option<Instant>>,
    /// From the previous spell of work, for as long as the pages cannot be read.
    stranded_earlier: RefCell<Vec<(Rc<Intent>, Instant)>>,
    /// When another writer was last noticed.
    company: Cell<Option<Instant>>,
    work: Signal,
    progress: Signal,
}

impl Journal {
    pub fn new(
        mode: JournalMode,
        owner: LeaseScope,
        namespace: &str,
        epoch: Option<Epoch>,
        clock: Clock,
    ) -> Self {
        let availability = match mode {
            JournalMode::Off => Availability::Lost("--journal=off".into()),
            JournalMode::Auto | JournalMode::Required => Availability::Loading,
        };
        let ledger = RefCell::new(Ledger::new(owner, namespace.into(), epoch));
        let (looks_asked, looks_finished, failures, last_failure, company, work, progress) =
            Default::default();
        Self {
            ledger,
            availability: RefCell::new(availability),
            clock,
            looks_asked,
            looks_finished,
            failures,
            last_failure,
            out_of_use_since: Cell::new(None),
            stranded_earlier: RefCell::default(),
            company,
            work,
            progress,
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Entries) -> T) -> T {
        let result = change(&mut self.ledger.borrow_mut().entries);
        self.work.raise();
        self.progress.raise();
        result
    }

    pub fn availability(&self) -> Availability {
        self.availability.borrow().clone()
    }

    pub fn is_loading(&self) -> bool {
        *self.availability.borrow() == Availability::Loading
    }

    fn is_out_of_use(&self) -> bool {
        self.availability.borrow().outage().is_some()
    }

    pub async fn until_loaded_or_failed(&self) {
        self.progress.until(|| !self.is_loading() || self.failures.get() > 0).await;
    }

    /// Whether some other process may have served claims within `span`, unseen by watches that lag.
    pub fn may_have_had_company(&self, span: Duration) -> bool {
        // While the pages cannot be read, anyone could be at work unnoticed.
        let was_blind = self.last_failure.get().is_some_and(|failed| failed.elapsed() < span);
        was_blind || self.is_out_of_use() || self.noticed_company_within(span)
    }

    pub fn noticed_company_within(&self, span: Duration) -> bool {
        self.company.get().is_some_and(|noticed| noticed.elapsed() <= span)
    }

    pub async fn notices(&self) -> Vec<Notice> {
        let take =
            || Some(self.ledger.borrow_mut().entries.take_notices()).filter(|notices| !notices.is_empty());
        self.progress.until_some(take).await
    }

    /// If another writer gets in before it is stored, it is withdrawn.
    pub fn open(&self, intent: Rc<Intent>) -> IntentId {
        self.change(|entries| entries.open(intent, fastrand::u32(..), (self.clock)().as_second()))
    }

    /// Waits until the intent and its marks are stored, or it is clear that they will not be.
    pub async fn custody(&self, ticket: &IntentId) -> Custody {
        let look = || {
            let (ledger, availability) = (self.ledger.borrow(), self.availability.borrow());
            let Some(entry) = ledger.entries.get_open(ticket) else {
                return Some(Custody::Gone);
            };
            match availability.outage() {
                _ if !entry.is_unwritten() => Some(Custody::Stored),
                Some(_) if entry.stored.is_some() => Some(Custody::Stored),
                Some(cause) => Some(Custody::InMemory(cause.into())),
                None => entry.homeless.then(|| Custody::InMemory("no page has room for the intent".into())),
            }
        };
        self.progress.until_some(look).await
    }

    /// Either this write shows us another pod's closing, or that pod's write shows it that we are still at work.
    pub async fn store_again(&self, ticket: &IntentId) {
        self.change(|entries| entries.get_mut(ticket).map(|entry| entry.needs_rewrite = true));
        self.custody(ticket).await;
    }

    pub fn note_sent(&self, ticket: &IntentId) {
        if let Some(entry) = self.ledger.borrow_mut().entries.get_mut(ticket) {
            entry.sent = true;
        }
    }

    /// `None` once the intent is closed.
    pub fn status(&self, ticket: &IntentId) -> Option<IntentStatus> {
        self.ledger.borrow().entries.get_open(ticket).map(|entry| entry.record.status.clone())
    }

    /// Another pod may be at work on it right now, and have replaced the volume by a new one with the same id.
    pub fn is_contested(&self, ticket: &IntentId) -> bool {
        self.ledger.borrow().entries.get(ticket).is_some_and(|entry| entry.contested)
    }

    pub fn suspect(&self, ticket: &IntentId) {
        self.change(|entries| entries.get_mut(ticket).map(|entry| entry.record.status.suspect = true));
    }

    pub fn suspect_all(&self, matches: impl Fn(&Intent) -> bool) {
        self.change(|entries| {
            let concerned = entries.iter_mut().filter(|entry| matches(&entry.record.intent));
            concerned.for_each(|entry| entry.record.status.suspect = true);
        });
    }

    /// `None` resumes it.
    pub fn park(&self, ticket: &IntentId, cause: Option<&str>) {
        self.change(|entries| entries.park(ticket, cause));
    }

    pub fn close(&self, ticket: &IntentId, closing: Closing) {
        self.change(|entries| entries.close(ticket, closing, Instant::now() + CLOSING_DELAY));
    }

    /// Writes the closings that wait, without further delay.
    pub fn hurry(&self) {
        let now = Instant::now();
        self.change(|entries| {
            entries.iter_mut().filter_map(|entry| entry.closing.as_mut()).for_each(|(_, due)| *due = now)
        });
    }

    /// Waits until no closing of this claim, or of any, is still to be written.
    pub async fn flush(&self, claim_uid: Option<&str>) {
        let waits = || {
            let ledger = self.ledger.borrow();
            match claim_uid {
                Some(uid) => ledger.entries.of_claim(uid).any(|entry| !entry.is_open()),
                None => ledger.entries.iter().any(|entry| !entry.is_open()),
            }
        };
        if waits() {
            self.hurry();
            self.progress.until(|| !waits() || self.is_out_of_use()).await;
        }
    }

    /// Reads every page again, to learn what other writers have done. False if that failed and may yet succeed.
    pub async fn look_again(&self) -> bool {
        let (failures, asked) = (self.failures.get(), self.looks_asked.get());
        self.looks_asked.set(asked + 1);
        self.work.raise();
        let outcome = || match *self.availability.borrow() {
            Availability::Lost(_) => Some(true),
            _ if self.looks_finished.get() > asked => Some(true),
            _ => (self.failures.get() != failures).then_some(false),
        };
        self.progress.until_some(outcome).await
    }

    /// The claim's oldest open intent, unless that is parked and another is not.
    pub fn open_for(&self, claim_uid: &str) -> Option<(IntentId, Rc<Intent>)> {
        let ledger = self.ledger.borrow();
        let open =
            ledger.entries.of_claim(claim_uid).filter(|entry| entry.is_open()).map(|entry| &entry.record);
        open.min_by_key(|record| (record.status.parked.is_some(), record.opened))
            .map(|record| (IntentId::of(record), record.intent.clone()))
    }

    /// The intents for a volume of this name that could still act on it.
    ///
    /// One that is stored as suspect and parked can destroy nothing, and may be waiting for that very PV to go.
    /// Asking while the journal is lost makes suspect every intent that turns up later, since its PV may be let go now.
    pub fn holding(&self, volume: &str) -> Vec<Rc<Intent>> {
        let mut ledger = self.ledger.borrow_mut();
        let is_lost = matches!(*self.availability.borrow(), Availability::Lost(_));
        ledger.worked_blind |= is_lost;
        let holds = |entry: &&Entry| {
            let status = if is_lost || entry.page.is_none() {
                Some(&entry.record.status)
            } else {
                entry.stored.as_ref()
            };
            let is_harmless = status.is_some_and(|status| status.suspect && status.parked.is_some());
            entry.record.intent.volume == volume && !is_harmless && (entry.is_open() || !is_lost)
        };
        ledger.entries.iter().filter(holds).map(|entry| entry.record.intent.clone()).collect()
    }

    pub fn any_open(&self, matches: impl Fn(&Intent) -> bool) -> bool {
        self.ledger.borrow().entries.iter_open().any(|entry| matches(&entry.record.intent))
    }

    pub fn reads_from(&self, source: &Source) -> bool {
        self.any_open(|intent| intent.source() == Some(source))
    }

    pub fn open_records(&self) -> Vec<Record> {
        self.ledger.borrow().entries.iter_open().map(|entry| entry.record.clone()).collect()
    }
}
