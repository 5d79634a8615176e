//! Takes our finalizers off snapshots and claims that nothing is being copied from any more.

use std::time::Duration;

use tokio::time::sleep;
use tracing::{debug, warn};

use crate::cluster::{ApiResult, Edit, ErrorKind, Scope};
use crate::controller::cache::CachedClaim;
use crate::controller::context::{Context, Trigger};
use crate::model::Reason;
use crate::model::{Claim, Kind, Meta, Snapshot, names};
use crate::plan::source::{Source, may_outlast};
use crate::runtime::{Requeue, digest};

/// Only the sidecar of a claim's own driver knows of a clone that is unsettled and has lost its claim.
const OTHER_DRIVERS_TURN: Duration = Duration::from_mins(10);

/// Returns once the queue is closed and the running attempts have ended.
pub async fn serve(cx: &Context) {
    let attempt = async |source: Source| match release(cx, &source).await {
        Ok(next) => next,
        Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::NotServed) => Requeue::Done,
        Err(error) if error.kind == ErrorKind::Conflict => Requeue::SOON,
        Err(error) => {
            warn!(source = %source.key(), finalizer = source.finalizer(), %error, "Cannot remove a finalizer");
            Requeue::Poll
        }
    };
    cx.sources.serve(cx.clients.config.source_workers, &attempt).await;
}

/// Finds the finalizers that a crash, or the Go sidecar, has left on snapshots. Never returns.
pub async fn sweep(cx: &Context, interval: Duration) {
    cx.watchers.volumes.until_listed_or_failed().await;
    loop {
        let each = |snapshot: Snapshot| {
            if snapshot.metadata.has_finalizer(names::SNAPSHOT_FINALIZER) {
                cx.sources.wake(Source::Snapshot(snapshot.metadata.key()));
            }
        };
        if !cx.clients.permissions.lacks("list", Kind::Snapshot)
            && let Err(error) = cx.clients.api.list(&Scope::default(), each).await
        {
            debug!(%error, "Snapshots cannot be listed, so this sweep is left out");
        }
        sleep(interval).await;
    }
}

async fn release(cx: &Context, source: &Source) -> ApiResult<Requeue> {
    let wake_on = |trigger| cx.sources.wake_on(source, trigger);
    let may_release =
        |verb| cx.clients.capabilities.snapshots && !cx.clients.permissions.lacks(verb, Kind::Snapshot);
    if matches!(source, Source::Snapshot(_)) && !(may_release("get") && may_release("update")) {
        return Ok(Requeue::Done);
    }
    if !cx.watchers.claims.is_current() || cx.journal.is_loading() {
        wake_on(Trigger::Watcher(Kind::Claim));
        wake_on(Trigger::Journal);
        return Ok(Requeue::IDLE);
    }
    wake_on(Trigger::Readers(digest(source.key())));
    if cx.journal.reads_from(source) {
        return Ok(Requeue::IDLE);
    }
    // As with the Go sidecar, a claim keeps its finalizer until it is deleted.
    let is_due = |meta: &Meta| {
        meta.has_finalizer(source.finalizer()) && (meta.is_deleting() || source.kind() != Kind::Claim)
    };
    let Some(meta) = cx.read_source(source).await?.filter(is_due) else { return Ok(Requeue::Done) };
    if Claim::provisioner_in(&meta).is_some_and(|name| !cx.clients.ownership.answers_to(name))
        && let Some(left) = meta.left_after_deletion(OTHER_DRIVERS_TURN, (cx.clients.clock)())
    {
        return Ok(Requeue::After(left));
    }
    let is_needed = || {
        cx.journal.reads_from(source)
            || cx.cache.borrow().claims.readers(source).any(|row| holds(row, source, &meta))
    };
    if !is_needed() && !cx.journal.look_again().await {
        return Ok(Requeue::Poll);
    }
    if is_needed() {
        return Ok(Requeue::IDLE);
    }
    cx.clients.api.edit(source.kind(), &meta, Edit::RemoveFinalizer(source.finalizer())).await?;
    Ok(Requeue::Done)
}

/// Whether a pending claim keeps its source. A deleted snapshot is kept only for restores that are under way, or
/// that are another sidecar's to judge.
fn holds(reader: &CachedClaim, source: &Source, meta: &Meta) -> bool {
    let claim = &reader.claim;
    let is_anothers = reader.waiting.is_none() && claim.provisioner().is_some();
    let is_idle = !is_anothers && reader.waiting != Some(Reason::Queued);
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
            holds(&CachedClaim { claim, waiting, since: Instant::now(), has_started }, &source, &meta)
        };
        assert_eq!([4, 5, 6].map(|second| holds(second, None, false)), [true, true, false]);
        assert_eq!([4, 5, 6].map(|second| holds(second, Some(Reason::Source), false)), [true, false, false]);
        assert!(holds(5, Some(Reason::Secret), true));
    }
}
