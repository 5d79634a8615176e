//! Drops one volume's intent from its page, beside a sidecar that may be writing the same page.

use std::collections::BTreeSet;

use super::listing::{doubts, no_journal};
use super::pages::{JournalPages, Place};
use crate::cli::read::Reader;
use crate::cli::report::words::{quoted, some_of};
use crate::cli::report::{Finding, Report, Who};
use crate::cluster::{ApiError, ApiResult, Backend, ErrorKind};
use crate::journal::page::{Page, Record};
use crate::model::{Key, Lease};

pub async fn forget(
    reader: &Reader,
    place: &Place,
    journal: &JournalPages,
    volume: &str,
    is_confirmed: bool,
) -> Report {
    let found = Vec::from_iter(journal.records().filter(|(_, record)| record.intent.volume == volume));
    let Some((_, first)) = found.first() else {
        let message = format!("the journal holds no intent for the volume {volume}");
        let absent = if journal.pages.is_empty() {
            no_journal(place)
        } else {
            Finding::fail("intents", "NoSuchIntent", message)
        };
        return Report::of(doubts(journal), absent);
    };
    let drivers = BTreeSet::from_iter(found.iter().map(|(stored, _)| &stored.page.header.owner.driver));
    if drivers.len() > 1 {
        let message =
            format!("several drivers have a volume {volume}; choose one with --driver: {}", some_of(drivers));
        return Finding::unknown("intents", "SeveralDrivers", message).into();
    }
    let risk = format!(
        "The volume {volume}, asked for by the claim {}, may exist in the storage system. If no PV comes to have it, \
         it is leaked until you delete it there.",
        first.intent.claim
    );
    if !is_confirmed {
        let command = place.command(&format!("forget {} --yes", quoted(volume)));
        let finding = Finding::unknown("intents", "NotConfirmed", format!("Nothing was changed. {risk}"));
        return finding.fix(Who::Administrator, "to drop the intent all the same:", command).into();
    }
    for (stored, record) in found {
        if let Err(error) = drop_from(reader, &stored.key, record).await {
            let reason = if error.kind == ErrorKind::Forbidden { "Forbidden" } else { "ApiUnavailable" };
            return Finding::unknown(
                "intents",
                reason,
                format!("cannot write the Lease {}: {error}", stored.key),
            )
            .into();
        }
    }
    let message = format!("The intent is dropped, and a running sidecar notices within 30 s. {risk}");
    Finding::warn("intents", "Forgotten", message).into()
}

/// The Lease's resource version and UID go with the write, so it undoes no other.
async fn drop_from(reader: &Reader, key: &Key, record: &Record) -> ApiResult<()> {
    loop {
        let Some(mut lease) = reader.get::<Lease>(key).await? else { return Ok(()) };
        let mut page =
            Page::read(&lease).map_err(|cause| ApiError::new(ErrorKind::Invalid, cause.to_string()))?;
        let is_it =
            |each: &mut Record| each.id == record.id && each.intent.claim_uid == record.intent.claim_uid;
        if page.records.extract_if(.., is_it).count() == 0 {
            return Ok(());
        }
        // The rest of the header stays: this write vouches for nothing.
        page.header.writes = page.header.writes.saturating_add(1);
        page.write_to(&mut lease);
        match reader.in_time(reader.client.put_lease(&lease)).await {
            Err(error) if error.kind == ErrorKind::Conflict => {}
            outcome => return outcome.map(drop),
        }
    }
}
