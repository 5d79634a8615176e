//! The verdict on a journal, and an entry for each intent. Pure.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::pages::{JournalPages, Place, StoredPage};
use crate::cli::report::words::{age, count, quoted};
use crate::cli::report::{Finding, Report, Who};
use crate::cluster::lease_names::{LeaseScope, ROLE_LABEL};
use crate::journal::custody::{is_original, is_unbroken};
use crate::journal::page::{IntentStatus, Record};
use crate::plan::intent::Intent;
use crate::plan::topology::{Segment, describe};

/// `live` says, by UID, whether each claim still exists.
pub fn report(place: &Place, journal: &JournalPages, live: &BTreeMap<&str, bool>, now: i64) -> Report {
    let entry = |(stored, record)| Entry::new(stored, record, live, now);
    let mut entries = Vec::from_iter(journal.records().map(entry));
    entries.sort_by_key(|entry| (-entry.age, &entry.intent.volume));

    let mut evidence = doubts(journal);
    let mut parked = entries.iter().filter_map(|entry| Some((entry.intent, entry.status.parked.as_ref()?)));
    if let Some((intent, cause)) = parked.next() {
        let message = format!("{} parked; the oldest because {cause}", count(parked.count() + 1, "intent"));
        let advice =
            "put that right, and the request resumes by itself. Or give the volume up, which may leak it:";
        let command = place.command(&format!("forget {} --yes", quoted(&intent.volume)));
        evidence.push(Finding::fail("intents", "IntentParked", message).fix(
            Who::Administrator,
            advice,
            command,
        ));
    }
    let otherwise = match entries.len() {
        0 if journal.pages.is_empty() => no_journal(place),
        0 => Finding::ok("intents", "NoIntents", "no intent is open, so a rollback would lose nothing"),
        open => {
            let message = format!("{} open; a rollback now could leak their volumes", count(open, "intent"));
            Finding::warn("intents", "IntentsOpen", message)
        }
    };
    Report {
        items: Some(entries.iter().map(Entry::json).collect()),
        listing: entries.iter().flat_map(Entry::lines).collect(),
        ..Report::of(evidence, otherwise)
    }
}

/// Why the pages may not show every open request.
pub fn doubts(journal: &JournalPages) -> Vec<Finding> {
    let unusable = journal.unusable.iter().map(|(name, cause)| {
        Finding::fail("journal", "PageUnusable", format!("the Lease {name} cannot be read: {cause}"))
    });
    let out_of_use = journal.statuses.iter().filter_map(|status| {
        let whose = format!("the sidecar of {}", named(&status.owner));
        if status.journal == "off" {
            let message = format!("{whose} runs with --journal=off, so only its memory holds its requests");
            return Some(Finding::unknown("journal", "JournalOff", message));
        }
        // With --journal=required it is a fault, and otherwise a note.
        let mut conditions = status.faults.iter().chain(&status.notes);
        let condition = conditions.find(|each| each.starts_with("journal: out of use"))?;
        Some(Finding::unknown("journal", "JournalOutOfUse", format!("{whose} says: {condition}")))
    });
    unusable.chain(out_of_use).collect()
}

pub fn no_journal(place: &Place) -> Finding {
    let whose = place.driver.as_ref().map(|driver| format!(" of {driver}")).unwrap_or_default();
    let message = format!(
        "namespace {} holds no journal{whose}: the sidecar keeps it elsewhere, may not write Leases, or is the Go \
         sidecar",
        place.namespace
    );
    let command = format!("kubectl get leases -A -l {ROLE_LABEL}");
    Finding::unknown("journal", "NoJournal", message).fix(
        Who::Administrator,
        "find its namespace, for -n:",
        command,
    )
}

fn named(LeaseScope { driver, node }: &LeaseScope) -> String {
    node.as_ref().map_or_else(|| driver.clone(), |node| format!("{driver} on node {node}"))
}

struct Entry<'a> {
    owner: &'a LeaseScope,
    intent: &'a Intent,
    status: IntentStatus,
    claim_state: &'static str,
    age: i64,
}

impl<'a> Entry<'a> {
    fn new(stored: &'a StoredPage, record: &'a Record, live: &BTreeMap<&str, bool>, now: i64) -> Self {
        let (header, mut status) = (&stored.page.header, record.status.clone());
        // What the next sidecar to read the page will conclude.
        status.suspect |=
            !is_original(header, stored.uid.as_deref()) || !is_unbroken(header, header.epoch.as_ref(), now);
        let claim_state = match live.get(record.intent.claim_uid.as_str()) {
            Some(true) => "live",
            Some(false) => "gone",
            None => "unknown",
        };
        let age = now.saturating_sub(record.opened).max(0);
        Self { owner: &header.owner, intent: &record.intent, status, claim_state, age }
    }

    fn zone(&self) -> Option<&Segment> {
        self.intent.placement.as_ref()?.preferred()
    }

    fn json(&self) -> Value {
        json!({
            "volume": self.intent.volume,
            "driver": self.owner.driver,
            "node": self.owner.node,
            "claim": self.intent.claim.to_string(),
            "claimState": self.claim_state,
            "ageSeconds": self.age,
            "state": self.status.state(),
            "suspect": self.status.suspect,
            "parkedBecause": self.status.parked,
            "topology": self.zone().map(|term| BTreeMap::from_iter(term.iter().cloned())),
        })
    }

    fn lines(&self) -> Vec<String> {
        let Self { owner, intent, status, claim_state, .. } = self;
        let lines = [
            Some(format!("{}  {}  {}", intent.volume, status.state(), age(self.age))),
            Some(format!("  claim {} ({claim_state}), driver {}", intent.claim, named(owner))),
            self.zone().map(|term| format!("  in {}", describe(term))),
            status.parked.as_ref().map(|cause| format!("  parked because {cause}")),
            status
                .suspect
                .then(|| "  suspect: without its claim, the volume is saved with policy Retain".into()),
        ];
        lines.into_iter().flatten().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::status::Status;
    use crate::journal::page::Page;
    use crate::model::Key;

    #[test]
    fn an_empty_page_proves_nothing_while_the_journal_is_out_of_use() {
        let reason = |status| {
            let page = StoredPage { key: Key::default(), uid: None, page: Page::default() };
            let journal =
                JournalPages { pages: vec![page], statuses: vec![status], ..JournalPages::default() };
            let place = Place { namespace: "system".into(), driver: None, node: None };
            report(&place, &journal, &BTreeMap::new(), 0).reason
        };
        let outage = || vec!["journal: out of use, for some cause".to_owned()];
        assert_eq!(reason(Status::default()), "NoIntents");
        assert_eq!(reason(Status { notes: outage(), ..Status::default() }), "JournalOutOfUse");
        assert_eq!(reason(Status { faults: outage(), ..Status::default() }), "JournalOutOfUse");
    }
}
