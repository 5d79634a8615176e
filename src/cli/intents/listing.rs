//! The verdict on a journal, and a row for each intent and each unconfirmed volume. Pure.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::pages::{JournalPages, Place};
use crate::cli::report::kubectl::quoted;
use crate::cli::report::words::{age, count};
use crate::cli::report::{Finding, Report, Who};
use crate::cluster::lease_names::{LeaseScope, ROLE_LABEL};
use crate::journal::page::{IntentStatus, Record};
use crate::journal::unconfirmed::Unconfirmed;
use crate::model::{Key, Map, Reason};
use crate::plan::topology::{describe, term_of};

pub const SUPERSEDED: &str = "its class or node has changed, and the claim goes on with a new request";
pub const REFUSED: &str =
    "the driver gave a final error after a call that it had not answered, so the volume may exist";

/// `live` says, by UID, whether each claim still exists.
pub fn report(place: &Place, journal: &JournalPages, live: &BTreeMap<String, bool>, now: i64) -> Report {
    let mut rows = Vec::from_iter(
        journal.intents().map(|(stored, record)| Row::of_intent(&stored.page.header.owner, record)),
    );
    let open = rows.len();
    rows.extend(journal.unconfirmed().into_iter().map(|(owner, volume)| Row::of_unconfirmed(owner, volume)));
    rows.sort_by_key(|row| (row.status.unconfirmed.is_some(), row.opened, row.volume.clone()));

    let mut evidence = doubts(journal);
    evidence.extend(parked(place, &rows));
    // Nothing about unconfirmed volumes bears on a rollback, so all of it is a warning.
    for (name, list) in &journal.lists {
        let unreadable =
            |cause| format!("the Lease {name}, which lists unconfirmed volumes, cannot be read: {cause}");
        evidence.extend(
            list.as_ref().err().map(|cause| Finding::warn("unconfirmed", "ListUnusable", unreadable(cause))),
        );
    }
    let mut otherwise = match open {
        0 if journal.pages.is_empty() => no_journal(place),
        0 => Finding::ok("intents", "NoIntents", "no intent is open, so a rollback would lose nothing"),
        open => {
            let message = format!("{} open; a rollback now could leak their volumes", count(open, "intent"));
            Finding::warn("intents", "IntentsOpen", message)
        }
    };
    if let Some(oldest) = rows.get(open) {
        let message = format!("{} may be orphaned", count(rows.len() - open, "unconfirmed volume"));
        evidence.push(Finding::warn("unconfirmed", Reason::Unconfirmed.code(), message));
        if otherwise.fix.is_none() {
            let advice = "look for each unconfirmed volume in the storage system, and delete it there if no PV has it. \
                          Then drop its record:";
            let command = place.command(&format!("forget {} --yes", quoted(&oldest.volume)));
            otherwise = otherwise.fix(Who::Administrator, advice, command);
        }
    }
    Report {
        items: Some(rows.iter().map(|row| row.json(live, now)).collect()),
        listing: rows.iter().flat_map(|row| row.lines(live, now)).collect(),
        ..Report::of(evidence, otherwise)
    }
}

fn parked(place: &Place, rows: &[Row]) -> Option<Finding> {
    let mut parked = rows.iter().filter_map(|row| Some((row, row.parked_because()?)));
    let (oldest, cause) = parked.next()?;
    let message = format!("{} parked; the oldest because {cause}", count(parked.count() + 1, "intent"));
    let (advice, words) = match oldest.status.may_crash_driver() {
        true => (
            "mend or upgrade the driver, then send the request again:",
            format!("retry {}", quoted(&oldest.volume)),
        ),
        false => (
            "put that right, and the request resumes by itself. Or give the volume up, which may leak it:",
            format!("forget {} --yes", quoted(&oldest.volume)),
        ),
    };
    Some(Finding::fail("intents", Reason::Parked.code(), message).fix(
        Who::Administrator,
        advice,
        place.command(&words),
    ))
}

/// Why the pages may not show every open request.
pub fn doubts(journal: &JournalPages) -> Vec<Finding> {
    let unusable = journal.unusable.iter().map(|(name, cause)| {
        Finding::fail(
            "journal",
            Reason::JournalPage.code(),
            format!("the Lease {name} cannot be read: {cause}"),
        )
    });
    let out_of_use = journal.statuses.iter().filter_map(|status| {
        let whose = format!("the sidecar of {}", named(&status.owner));
        if status.journal == "off" {
            let message = format!("{whose} runs with --journal=off, so only its memory holds its requests");
            return Some(Finding::unknown("journal", "JournalOff", message));
        }
        let condition = status.conditions.iter().find(|each| each.reason == Reason::Journal)?;
        Some(Finding::unknown(
            "journal",
            condition.reason.code(),
            format!("{whose} says: {}", condition.message),
        ))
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

struct Row<'a> {
    owner: &'a LeaseScope,
    volume: String,
    claim: Key,
    claim_uid: String,
    opened: i64,
    /// The segment that the request preferred, if any.
    topology: Map,
    status: IntentStatus,
    /// Its claim's history cannot be replayed, so a recovered volume would be kept and not deleted.
    lacks_history: bool,
}

impl<'a> Row<'a> {
    fn of_intent(owner: &'a LeaseScope, Record { intent, opened, status, .. }: &Record) -> Self {
        let preferred = intent.placement.as_ref().and_then(|placement| placement.preferred());
        Self {
            owner,
            volume: intent.volume.clone(),
            claim: intent.claim.clone(),
            claim_uid: intent.claim_uid.clone(),
            opened: *opened,
            topology: preferred.into_iter().flat_map(|segment| segment.iter().cloned()).collect(),
            status: status.clone(),
            lacks_history: intent.since.is_none(),
        }
    }

    fn of_unconfirmed(owner: &'a LeaseScope, volume: Unconfirmed) -> Self {
        let Unconfirmed { volume, claim, claim_uid, opened, topology, cause, .. } = volume;
        let status = IntentStatus { unconfirmed: Some(cause), ..IntentStatus::default() };
        Self { owner, volume, claim, claim_uid, opened, topology, status, lacks_history: false }
    }

    fn claim_state(&self, live: &BTreeMap<String, bool>) -> &'static str {
        match live.get(&self.claim_uid) {
            Some(true) => "live",
            Some(false) => "gone",
            None => "unknown",
        }
    }

    fn parked_because(&self) -> Option<&String> {
        self.status.parked.as_ref().filter(|_| self.status.is_current())
    }

    fn json(&self, live: &BTreeMap<String, bool>, now: i64) -> Value {
        json!({
            "volume": self.volume,
            "driver": self.owner.driver,
            "node": self.owner.node,
            "claim": self.claim.to_string(),
            "claimState": self.claim_state(live),
            "ageSeconds": now.saturating_sub(self.opened).max(0),
            "state": self.status.state(),
            "suspect": self.lacks_history,
            "parkedBecause": self.parked_because(),
            "unconfirmedBecause": self.status.unconfirmed,
            "topology": (!self.topology.is_empty()).then_some(&self.topology),
        })
    }

    fn lines(&self, live: &BTreeMap<String, bool>, now: i64) -> Vec<String> {
        let Self { owner, volume, claim, status, topology, .. } = self;
        let why = match status {
            IntentStatus { unconfirmed: Some(cause), .. } => Some(format!("  may be orphaned: {cause}")),
            IntentStatus { superseded: true, .. } => Some(format!("  {SUPERSEDED}")),
            IntentStatus { refused: true, .. } => Some(format!("  {REFUSED}")),
            _ => self.parked_because().map(|cause| format!("  parked because {cause}")),
        };
        let lines = [
            Some(format!("{volume}  {}  {}", status.state(), age(now.saturating_sub(self.opened)))),
            Some(format!("  claim {claim} ({}), driver {}", self.claim_state(live), named(owner))),
            (!topology.is_empty()).then(|| format!("  in {}", describe(&term_of(topology)))),
            why,
            self.lacks_history
                .then(|| "  without its claim, the volume is kept under a PV with policy Retain".into()),
        ];
        lines.into_iter().flatten().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::super::pages::StoredPage;
    use super::*;
    use crate::cli::report::Verdict;
    use crate::cluster::status::{Status, StatusCondition};
    use crate::journal::page::{Page, Unusable};
    use crate::journal::unconfirmed::UnconfirmedList;
    use crate::plan::intent::Intent;

    fn record(id: u32, status: IntentStatus) -> Record {
        let intent = Intent { volume: format!("pvc-{id}"), since: Some(1), ..Intent::default() };
        Record { id, opened: id.into(), intent: Rc::new(intent), status, segments: None }
    }

    fn journal(records: Vec<Record>) -> JournalPages {
        let page = StoredPage { key: Key::default(), page: Page { records, ..Page::default() } };
        JournalPages { pages: vec![page], ..JournalPages::default() }
    }

    fn judged(journal: &JournalPages) -> Report {
        report(&Place { namespace: "system".into(), driver: None, node: None }, journal, &BTreeMap::new(), 10)
    }

    fn column(report: &Report, key: &str) -> Value {
        report.items.iter().flatten().map(|item| item[key].clone()).collect()
    }

    #[test]
    fn an_empty_page_proves_nothing_while_the_journal_is_unavailable() {
        let reason = |reason, ready| {
            let conditions = vec![StatusCondition { reason, ready, message: String::new() }];
            judged(&JournalPages {
                statuses: vec![Status { conditions, ..Status::default() }],
                ..journal(vec![])
            })
            .reason
        };
        assert_eq!(reason(Reason::Capacity, true), "NoIntents");
        assert_eq!(reason(Reason::Journal, true), "JournalOutOfUse");
        assert_eq!(reason(Reason::Journal, false), "JournalOutOfUse");
    }

    #[test]
    fn an_unconfirmed_volume_is_listed_once_and_leaves_the_verdict_alone() {
        let moving = record(1, IntentStatus { unconfirmed: Some("why".into()), ..IntentStatus::default() });
        let list = UnconfirmedList {
            volumes: Vec::from_iter(Unconfirmed::of(&moving)),
            ..UnconfirmedList::default()
        };
        let lists = vec![("a".into(), Ok(list)), ("b".into(), Err(Unusable::Foreign))];
        let report = judged(&JournalPages { lists, ..journal(vec![moving]) });
        assert_eq!((report.verdict, report.reason), (Verdict::Fine, "NoIntents"));
        assert_eq!(column(&report, "unconfirmedBecause"), json!(["why"]));
    }

    #[test]
    fn only_a_request_that_is_still_wanted_counts_as_parked() {
        let parked = IntentStatus { parked: Some("why".into()), ..IntentStatus::default() };
        let mut old = record(1, IntentStatus { superseded: true, ..parked.clone() });
        Rc::make_mut(&mut old.intent).since = None;
        let refused = record(2, IntentStatus { refused: true, ..IntentStatus::default() });
        let report = judged(&journal(vec![old, refused]));
        assert_eq!(
            (report.reason, column(&report, "state")),
            ("IntentsOpen", json!(["superseded", "refused"]))
        );
        assert_eq!(column(&report, "suspect"), json!([true, false]));

        for (breaks, words) in [(2, "forget pvc-3 --yes"), (3, "retry pvc-3")] {
            let report = judged(&journal(vec![record(3, IntentStatus { breaks, ..parked.clone() })]));
            assert_eq!(
                report.fix.unwrap().command.unwrap(),
                format!("csi-provisioner intents {words} -n system")
            );
        }
    }
}
