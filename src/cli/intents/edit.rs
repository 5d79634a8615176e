//! `forget` and `retry`: changes to one volume's records, beside a sidecar that may be writing the same Leases.

use std::collections::BTreeSet;

use super::listing::{doubts, no_journal};
use super::pages::{JournalPages, Place};
use crate::cli::read::Reader;
use crate::cli::report::kubectl::quoted;
use crate::cli::report::words::some_of;
use crate::cli::report::{Finding, Report, Who};
use crate::cluster::lease_names::LeaseScope;
use crate::cluster::{ApiError, ApiResult, Backend, ErrorKind};
use crate::journal::page::{Page, Record, Unusable};
use crate::journal::unconfirmed::UnconfirmedList;
use crate::model::{Key, Lease};

/// Drops every record of the volume, from the pages and from the list of unconfirmed volumes.
pub async fn forget(
    reader: &Reader,
    place: &Place,
    journal: &JournalPages,
    volume: &str,
    is_confirmed: bool,
) -> Report {
    let (claim, owners) = match find(place, journal, volume) {
        Ok(found) => found,
        Err(report) => return *report,
    };
    let risk = format!(
        "The volume {volume}, asked for by the claim {claim}, may exist in the storage system. If no PV comes to have \
         it, it is leaked until you delete it there."
    );
    if !is_confirmed {
        let command = place.command(&format!("forget {} --yes", quoted(volume)));
        let finding = Finding::unknown("intents", "NotConfirmed", format!("Nothing was changed. {risk}"));
        return finding.fix(Who::Administrator, "to drop the intent all the same:", command).into();
    }
    for (stored, record) in journal.records().filter(|(_, record)| record.intent.volume == volume) {
        let drop_it =
            |records: &mut Vec<Record>| records.extract_if(.., |each| is_same(each, record)).count() > 0;
        if let Err(error) = update_page(reader, &stored.key, drop_it).await {
            return unwritten(&stored.key, &error);
        }
    }
    // After the pages, since a record may have moved from there meanwhile.
    for owner in owners {
        let key = Key::new(&place.namespace, owner.unconfirmed());
        let drop_it = |lease: &mut Lease| {
            let Ok(mut list) = UnconfirmedList::read(lease) else { return Ok(false) };
            let is_changed = list.volumes.extract_if(.., |each| each.volume == volume).count() > 0;
            list.write_to(lease);
            Ok(is_changed)
        };
        let is_known = journal.lists.iter().any(|(name, _)| *name == key.name);
        match update(reader, &key, drop_it).await {
            Err(error) if is_known || error.kind != ErrorKind::Forbidden => return unwritten(&key, &error),
            _ => {}
        }
    }
    let message = format!("The intent is dropped, and a running sidecar notices within 30 s. {risk}");
    Finding::warn("intents", "Forgotten", message).into()
}

/// Has a parked request sent again, with a clean count of broken connections.
pub async fn retry(reader: &Reader, place: &Place, journal: &JournalPages, volume: &str) -> Report {
    if let Err(report) = find(place, journal, volume) {
        return *report;
    }
    let is_parked = |record: &Record| {
        record.intent.volume == volume && record.status.is_current() && record.status.parked.is_some()
    };
    let parked = Vec::from_iter(journal.records().filter(|(_, record)| is_parked(record)));
    if parked.is_empty() {
        let message = format!(
            "Nothing was changed: no request for the volume {volume} is parked, so none waits for this"
        );
        return Finding::fail("intents", "NotParked", message).into();
    }
    for (stored, record) in parked {
        let resume = |records: &mut Vec<Record>| {
            let Some(found) = records.iter_mut().find(|each| is_same(each, record)) else { return false };
            (found.status.parked, found.status.breaks) = (None, 0);
            true
        };
        if let Err(error) = update_page(reader, &stored.key, resume).await {
            return unwritten(&stored.key, &error);
        }
    }
    let message = format!(
        "The request for {volume} is no longer parked, and a running sidecar notices within 30 s. If the cause \
         remains, it is parked again."
    );
    Finding::ok("intents", "Retried", message).into()
}

/// The claim that asked for the volume, and the sidecars that have records of it. The error is the report to print.
fn find<'a>(
    place: &Place,
    journal: &'a JournalPages,
    volume: &str,
) -> Result<(Key, BTreeSet<&'a LeaseScope>), Box<Report>> {
    let intents = journal.intents().filter(|(_, record)| record.intent.volume == volume);
    let intents = intents.map(|(stored, record)| (&stored.page.header.owner, record.intent.claim.clone()));
    let unconfirmed = journal.unconfirmed().into_iter().filter(|(_, each)| each.volume == volume);
    let (owners, mut claims): (BTreeSet<_>, BTreeSet<_>) =
        intents.chain(unconfirmed.map(|(owner, each)| (owner, each.claim))).unzip();
    let Some(claim) = claims.pop_first() else {
        let absent = match journal.pages.is_empty() {
            true => no_journal(place),
            false => Finding::fail(
                "intents",
                "NoSuchIntent",
                format!("the journal holds no intent for the volume {volume}"),
            ),
        };
        return Err(Box::new(Report::of(doubts(journal), absent)));
    };
    let drivers = BTreeSet::from_iter(owners.iter().map(|owner| &owner.driver));
    if drivers.len() > 1 {
        let message =
            format!("several drivers have a volume {volume}; choose one with --driver: {}", some_of(drivers));
        return Err(Box::new(Finding::unknown("intents", "SeveralDrivers", message).into()));
    }
    Ok((claim, owners))
}

fn is_same(one: &Record, other: &Record) -> bool {
    one.id == other.id && one.intent.claim_uid == other.intent.claim_uid
}

fn unwritten(key: &Key, error: &ApiError) -> Report {
    let reason = if error.kind == ErrorKind::Forbidden { "Forbidden" } else { "ApiUnavailable" };
    Finding::unknown("intents", reason, format!("cannot write the Lease {key}: {error}")).into()
}

async fn update_page(reader: &Reader, key: &Key, change: impl Fn(&mut Vec<Record>) -> bool) -> ApiResult<()> {
    let change = |lease: &mut Lease| {
        let mut page = Page::read(lease)?;
        let is_changed = change(&mut page.records);
        // The rest of the header is the sidecar's.
        page.header.writes = page.header.writes.saturating_add(1);
        page.write_to(lease);
        Ok(is_changed)
    };
    update(reader, key, change).await
}

/// `change` says whether there is anything to write. The Lease's resource version and UID go with the write, so it
/// undoes no other.
async fn update(
    reader: &Reader,
    key: &Key,
    change: impl Fn(&mut Lease) -> Result<bool, Unusable>,
) -> ApiResult<()> {
    loop {
        let Some(mut lease) = reader.get::<Lease>(key).await? else { return Ok(()) };
        if !change(&mut lease).map_err(|cause| ApiError::new(ErrorKind::Invalid, cause.to_string()))? {
            return Ok(());
        }
        match reader.in_time(reader.client.put_lease(&lease)).await {
            Err(error) if error.kind == ErrorKind::Conflict => {}
            outcome => return outcome.map(drop),
        }
    }
}
