//! Takes our finalizers off snapshots and claims that nothing is being copied from any more.

use std::time::Duration;

use tokio::time::sleep;
use tracing::{debug, warn};

use crate::cluster::{ApiResult, Edit, Fault, Scope};
use crate::model::{Claim, Kind, Meta, Snapshot, names};
use crate::plan::source::{Source, may_outlast};
use crate::tenure::{Tenure, Topic};
use crate::view::{Row, Waiting};
use crate::work::{Next, digest};

/// Only the sidecar of a claim's own driver knows of a clone that is unsettled and has lost its claim.
const OTHER_DRIVERS_TURN: Duration = Duration::from_mins(10);

/// Returns once the queue is closed and the running attempts have ended.
pub async fn serve(tenure: &Tenure) {
    let attempt = async |source: Source| match release(tenure, &source).await {
        Ok(next) => next,
        Err(error) if matches!(error.fault, Fault::NotFound | Fault::NotServed) => Next::Done,
        Err(error) if error.fault == Fault::Conflict => Next::SOON,
        Err(error) => {
            warn!(source = %source.key(), finalizer = source.finalizer(), %error, "Cannot remove a finalizer");
            Next::Poll
        }
    };
    tenure.sources.serve(tenure.base.config.source_workers, &attempt).await;
}

/// Finds the finalizers that a crash, or the Go sidecar, has left on snapshots. Never returns.
pub async fn sweep(tenure: &Tenure, interval: Duration) {
    tenure.feeds.volumes.until_listed_or_failed().await;
    loop {
        let each = |snapshot: Snapshot| {
            if snapshot.metadata.has_finalizer(names::SNAPSHOT_FINALIZER) {
                tenure.sources.wake(Source::Snapshot(snapshot.metadata.key()));
            }
        };
        if !tenure.base.rights.lacks("list", Kind::Snapshot)
            && let Err(error) = tenure.base.api.list(&Scope::default(), each).await
        {
            debug!(%error, "Snapshots cannot be listed, so this sweep is left out");
        }
        sleep(interval).await;
    }
}

async fn release(tenure: &Tenure, source: &Source) -> ApiResult<Next> {
    let listen = |topic| tenure.sources.listen(source, topic);
    let may_release = |verb| tenure.base.profile.snapshots && !tenure.base.rights.lacks(verb, Kind::Snapshot);
    if matches!(source, Source::Snapshot(_)) && !(may_release("get") && may_release("update")) {
        return Ok(Next::Done);
    }
    if !tenure.feeds.claims.is_current() || tenure.journal.is_loading() {
        listen(Topic::Feed(Kind::Claim));
        listen(Topic::Journal);
        return Ok(Next::IDLE);
    }
    listen(Topic::Readers(digest(source.key())));
    if tenure.journal.reads_from(source) {
        return Ok(Next::IDLE);
    }
    // As with the Go sidecar, a claim keeps its finalizer until it is deleted.
    let is_due = |meta: &Meta| {
        meta.has_finalizer(source.finalizer()) && (meta.is_deleting() || source.kind() != Kind::Claim)
    };
    let Some(meta) = tenure.read_source(source).await?.filter(is_due) else { return Ok(Next::Done) };
    if Claim::provisioner_in(&meta).is_some_and(|name| !tenure.base.ownership.answers_to(name))
        && let Some(left) = meta.left_after_deletion(OTHER_DRIVERS_TURN, (tenure.base.clock)())
    {
        return Ok(Next::After(left));
    }
    let is_needed = || {
        tenure.journal.reads_from(source)
            || tenure.view.borrow().claims.readers(source).any(|row| holds(row, source, &meta))
    };
    if !is_needed() && !tenure.journal.look_again().await {
        return Ok(Next::Poll);
    }
    if is_needed() {
        return Ok(Next::IDLE);
    }
    tenure.base.api.edit(source.kind(), &meta, Edit::RemoveFinalizer(source.finalizer())).await?;
    Ok(Next::Done)
}

/// Whether a pending claim keeps its source. A deleted snapshot is kept only for restores that are under way, or
/// that are another sidecar's to judge.
fn holds(reader: &Row, source: &Source, meta: &Meta) -> bool {
    let claim = &reader.claim;
    let is_anothers = reader.waiting.is_none() && claim.provisioner().is_some();
    let is_idle = !is_anothers && reader.waiting != Some(Waiting::Queued);
    // Within the second of the deletion, only the sidecar that serves the claim knows which came first.
    let may_have_started =
        reader.has_started || is_anothers && claim.metadata.creation_timestamp == meta.deletion_timestamp;
    (may_have_started || may_outlast(&claim.metadata, meta))
        && !(is_idle && meta.is_deleting() && source.kind() == Kind::Snapshot)
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tokio::time::Instant;

    use super::*;
    use crate::model::Key;

    #[test]
    fn a_claim_from_the_second_of_the_deletion_holds_its_source_unless_we_know_better() {
        let deleted = json!({"deletionTimestamp": "2026-01-01T00:00:05Z"});
        let (source, meta) = (Source::Claim(Key::default()), serde_json::from_value(deleted).unwrap());
        let holds = |second: u8, waiting, has_started| {
            let created = format!("2026-01-01T00:00:0{second}Z");
            let metadata =
                json!({"creationTimestamp": created, "annotations": {names::STORAGE_PROVISIONER: "d"}});
            let claim = serde_json::from_value(json!({"metadata": metadata})).unwrap();
            holds(&Row { claim, waiting, since: Instant::now(), has_started }, &source, &meta)
        };
        assert_eq!([4, 5, 6].map(|second| holds(second, None, false)), [true, true, false]);
        assert_eq!([4, 5, 6].map(|second| holds(second, Some(Waiting::Source), false)), [true, false, false]);
        assert!(holds(5, Some(Waiting::Secret), true));
    }
}
