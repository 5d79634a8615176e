//! What this process knows and no page says, while the pages are out of reach and from one spell of work to the next.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use super::Journal;
use super::custody::LONGEST_NEGLECT;
use super::entry::Entry;
use super::page::Record;
use crate::plan::intent::Intent;

/// Pages count time in whole seconds.
const ROUNDING: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Legacy {
    /// Outcomes that could not be stored.
    pub unstored: Vec<Record>,
    stranded: Vec<(Rc<Intent>, Instant)>,
    /// A kept PV was let go, and the pages have not been read since.
    worked_blind: bool,
}

impl Journal {
    /// While the journal is out of use, for how long a page may still hold an intent for this volume that its
    /// next reader would trust.
    pub fn stranded_for(&self, volume: &str) -> Option<Duration> {
        self.out_of_use_since.get()?;
        let deadlines = self.stranded().into_iter().filter(|(intent, _)| intent.volume == volume);
        deadlines.map(|(_, until)| until - Instant::now()).max()
    }

    /// The intents that pages may hold unmarked, and when neglect will have made each suspect if we write no more.
    fn stranded(&self) -> Vec<(Rc<Intent>, Instant)> {
        let (ledger, now) = (self.ledger.borrow(), Instant::now());
        let until = self.out_of_use_since.get().unwrap_or(now) + LONGEST_NEGLECT + ROUNDING;
        let is_trusted = |entry: &&Entry| {
            entry.page.is_some() && !entry.stored.as_ref().is_some_and(|status| status.suspect)
        };
        let known =
            ledger.entries.iter().filter(is_trusted).map(|entry| (entry.record.intent.clone(), until));
        let earlier = self.stranded_earlier.borrow();
        known
            .chain(earlier.iter().filter(|_| !ledger.is_loaded()).cloned())
            .filter(|(_, until)| *until > now)
            .collect()
    }

    pub fn legacy(&self) -> Legacy {
        let ledger = self.ledger.borrow();
        let unstored = ledger.entries.iter_open().filter(|entry| entry.sent && entry.stored.is_none());
        Legacy {
            unstored: unstored.map(|entry| entry.record.clone()).collect(),
            stranded: self.stranded(),
            worked_blind: ledger.worked_blind && (self.is_out_of_use() || !ledger.is_loaded()),
        }
    }

    pub fn inherit(&self, Legacy { unstored, stranded, worked_blind }: Legacy) {
        self.ledger.borrow_mut().worked_blind = worked_blind;
        self.stranded_earlier.replace(stranded);
        self.change(|entries| unstored.into_iter().for_each(|record| entries.carry(record)));
    }
}
