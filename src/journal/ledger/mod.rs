//! The pages as last seen, and what is written to them. Pure: times come in as arguments.

mod next;
mod reading;

pub use self::next::Step;
pub use self::reading::Finding;
use super::custody;
use super::entries::{Entries, Sight};
use super::page::{Header, Page, Unusable};
use crate::cluster::election::{Epoch, blank_lease};
use crate::cluster::lease_names::LeaseScope;
use crate::model::{Key, Lease};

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

pub struct Ledger {
    owner: LeaseScope,
    namespace: String,
    epoch: Option<Epoch>,
    slots: Vec<Slot>,
    last_written: usize,
    pub entries: Entries,
    /// We have let a kept PV go without asking the journal, as a sidecar without one would.
    pub worked_blind: bool,
}

impl Ledger {
    pub fn new(owner: LeaseScope, namespace: String, epoch: Option<Epoch>) -> Self {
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

    pub fn describe_unusable(&self, index: usize, cause: &Unusable) -> String {
        format!("the Lease {} is left untouched: {cause}", self.key(index))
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
        let held = self.entries.iter_open().filter(|entry| exists && entry.page == Some(index));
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
}
