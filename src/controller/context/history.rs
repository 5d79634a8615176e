//! Feeds the fold in `plan::proof`: from the running watches, and from replays of what came before them.
//!
//! One replay of each kind serves all intents. It ends when it reaches the running watch.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use super::{Context, Trigger};
use crate::cluster::watcher::Progress;
use crate::cluster::{ApiError, ApiResult, Change, ErrorKind, Scope};
use crate::model::{Claim, Kind, Meta, Pv, Record, digest};
use crate::plan::intent::Intent;
use crate::plan::proof::{self, OLDEST, Version, Watch};
use crate::runtime::Signal;
use crate::runtime::metrics::METRICS;

/// A replay delivers its backlog, or its 410, at once. Silence proves nothing, but after this it is not waited for.
const QUIET: Duration = Duration::from_millis(500);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);
/// A busy server forgets events while we ask for them.
const TRIES_AFTER_EXPIRY: u32 = 4;

#[derive(Default)]
pub struct Replays {
    claims: Replay,
    pvs: Replay,
    /// By claim UID: the PV that has been seen with an intent's name and claim, in its latest state.
    seen_pvs: RefCell<BTreeMap<String, Rc<Pv>>>,
    changed: Signal,
}

#[derive(Default)]
struct Replay {
    is_asked: Cell<bool>,
    /// The earliest version that has been asked of the server, whatever its answer.
    tried: Cell<Option<Version>>,
    /// `Some` while one runs, with when it last delivered, once the server has accepted it.
    running: Cell<Option<Option<Instant>>>,
}

impl Replays {
    /// Has the history reach back to the creation of every open intent's claim, as far as the server remembers.
    pub fn ask(&self) {
        self.claims.is_asked.set(true);
        self.pvs.is_asked.set(true);
        self.changed.raise();
    }

    pub fn seen_pv(&self, intent: &Intent) -> Option<Rc<Pv>> {
        self.seen_pvs.borrow().get(&intent.claim_uid).filter(|pv| intent.is_for(pv)).cloned()
    }

    pub(super) fn forget_claim(&self, uid: &str) {
        self.seen_pvs.borrow_mut().remove(uid);
    }

    fn of(&self, kind: Kind) -> &Replay {
        if kind == Kind::Claim { &self.claims } else { &self.pvs }
    }
}

/// A kind of object whose events are part of the proof.
pub(super) trait Recorded: Record {
    fn meta(&self) -> &Meta;
    fn fold(cx: &Context, change: &Change<Self>, version: Version);
}

impl Recorded for Claim {
    fn meta(&self) -> &Meta {
        &self.metadata
    }

    fn fold(cx: &Context, change: &Change<Self>, version: Version) {
        match change {
            Change::Added(claim) => cx.history.borrow_mut().claim_added(claim, version),
            Change::Deleted(claim) => {
                cx.history.borrow_mut().claim_deleted(claim, version);
                cx.notify(Trigger::ClaimOver(digest(&claim.metadata.uid)));
            }
            _ => {}
        }
    }
}

impl Recorded for Pv {
    fn meta(&self) -> &Meta {
        &self.metadata
    }

    fn fold(cx: &Context, change: &Change<Self>, version: Version) {
        let (driver, history) = (&cx.clients.capabilities.name, &mut cx.history.borrow_mut());
        match change {
            Change::Added(pv) => history.pv_added(driver, pv, version),
            Change::Modified(pv) => history.pv_modified(driver, pv, version),
            Change::Deleted(pv) => history.pv_deleted(driver, pv, version),
            _ => {}
        }
        let Some((pv, uid)) = change.object().and_then(|pv| Some((pv, pv.claim_uid()?))) else { return };
        if cx.journal.of_claim(uid).iter().any(|record| record.intent.is_for(pv)) {
            let seen = &mut cx.replays.seen_pvs.borrow_mut();
            if seen
                .get(uid)
                .is_none_or(|seen| proof::version(&seen.metadata.resource_version) < Some(version))
            {
                seen.insert(uid.into(), Rc::new(pv.clone()));
                cx.notify(Trigger::ClaimOver(digest(uid)));
            }
        }
    }
}

pub(super) fn follow<R: Recorded>(cx: &Context, progress: Progress<R>) {
    match progress {
        Progress::Resumes(version) => {
            if let Some(version) = proof::version(version) {
                cx.history.borrow_mut().open(R::KIND, Watch::Running, version);
            }
        }
        Progress::Delivers(change) => fold(cx, change, Watch::Running),
        Progress::Breaks => break_off(cx, R::KIND),
    }
    cx.replays.changed.raise();
}

fn fold<R: Recorded>(cx: &Context, change: &Change<R>, watch: Watch) {
    let version = match change {
        Change::Alive => return,
        Change::Bookmark(version) | Change::Undecodable(version) => version,
        Change::Added(object) | Change::Modified(object) | Change::Deleted(object) => {
            &object.meta().resource_version
        }
    };
    let Some(version) = proof::version(version) else { return break_off(cx, R::KIND) };
    if matches!(change, Change::Undecodable(_)) {
        cx.history.borrow_mut().undecodable(version);
    }
    R::fold(cx, change, version);
    cx.history.borrow_mut().advance(R::KIND, watch, version);
    if cx.history.borrow().is_crowded() {
        let needed = oldest_needed(cx);
        cx.history.borrow_mut().forget(needed);
    }
}

fn break_off(cx: &Context, kind: Kind) {
    if cx.history.borrow().starts_after(kind).is_none() {
        return;
    }
    cx.history.borrow_mut().break_off(kind);
    cx.replays.seen_pvs.take();
    cx.replays.claims.tried.set(None);
    cx.replays.pvs.tried.set(None);
    cx.replays.ask();
}

/// For each intent that can have proof, the version after which the history must be whole.
fn wanted(cx: &Context) -> Vec<Version> {
    let (history, records) =
        (cx.history.borrow(), cx.journal.records(|record| record.status.unconfirmed.is_none()));
    let since = |intent: &Intent| {
        intent.since.map(|since| history.since(&intent.claim_uid, &intent.claim).unwrap_or(since))
    };
    let mut versions =
        Vec::from_iter(records.iter().filter_map(|record| since(&record.intent)).map(|it| it.max(OLDEST)));
    versions.sort_unstable();
    versions
}

fn oldest_needed(cx: &Context) -> Version {
    let (history, cache) = (cx.history.borrow(), cx.cache.borrow());
    let is_replaying =
        [&cx.replays.claims, &cx.replays.pvs].iter().any(|replay| replay.running.get().is_some());
    let intents = wanted(cx).into_iter().filter(|version| *version > OLDEST || is_replaying);
    let claims = cache.claims.rows().map(|cached| cached.claim().metadata);
    intents
        .chain(claims.filter_map(|meta| history.since(&meta.uid, &meta.key())))
        .min()
        .unwrap_or(Version::MAX)
}

/// No replay is about to deliver more of the life of the intent's claim.
pub fn is_replay_idle(cx: &Context, intent: &Intent) -> bool {
    let history = cx.history.borrow();
    let Some(since) = history.since(&intent.claim_uid, &intent.claim).or(intent.since) else { return true };
    [Kind::Claim, Kind::Pv].into_iter().all(|kind| {
        let replay = cx.replays.of(kind);
        let is_quiet = |heard: Option<Instant>| heard.is_some_and(|heard| heard.elapsed() > QUIET);
        let is_replayed = replay.tried.get().is_some_and(|tried| tried <= since)
            && replay.running.get().is_none_or(is_quiet);
        history.starts_after(kind).is_some_and(|covered| covered <= since || is_replayed)
    })
}

/// Gives the running watch a moment to deliver what a list has already shown.
pub async fn await_pv_version(cx: &Context, version: Version) {
    let has_reached = || cx.history.borrow().has_reached(Kind::Pv, version);
    _ = timeout(QUIET, cx.replays.changed.until(has_reached)).await;
}

/// Replays this kind whenever an intent needs more of the past than the history has. Never returns.
pub(super) async fn replay_when_asked<R: Recorded>(cx: &Context) {
    let replay = cx.replays.of(R::KIND);
    let next = || {
        let covered = cx.history.borrow().starts_after(R::KIND)?;
        replay.is_asked.take().then_some(())?;
        let oldest = *wanted(cx).first()?;
        (oldest < covered && replay.tried.get().is_none_or(|tried| oldest < tried)).then_some(oldest)
    };
    let mut from = cx.replays.changed.until_some(next).await;
    loop {
        replay.tried.set(Some(from));
        replay.running.set(Some(None));
        let is_broken_off = || replay.tried.get().is_none();
        let earlier = tokio::select! {
            biased;
            () = cx.replays.changed.until(is_broken_off) => None,
            earlier = cx.replays.changed.until_some(next) => Some(earlier),
            () = replay_what_is_left::<R>(cx, from) => None,
        };
        replay.running.set(None);
        from = match earlier {
            Some(earlier) => earlier,
            None => cx.replays.changed.until_some(next).await,
        };
    }
}

/// From this version, or else from the oldest that the server still has.
async fn replay_what_is_left<R: Recorded>(cx: &Context, mut from: Version) {
    let (mut expiries, mut oldest) = (0, Vec::new());
    while cx.history.borrow().starts_after(R::KIND).is_some_and(|covered| from < covered)
        && !wanted(cx).is_empty()
    {
        let outcome = replay::<R>(cx, from).await;
        cx.replays.of(R::KIND).running.set(Some(None));
        match outcome {
            Ok(()) => return,
            Err(error) if error.kind == ErrorKind::Expired => {
                let later = Vec::from_iter(wanted(cx).into_iter().filter(|version| *version > from));
                let covered = cx.history.borrow().starts_after(R::KIND).unwrap_or(from);
                let served = oldest_served(&error).and_then(|version| {
                    oldest.push(version);
                    proof::replay_start(&oldest, covered)
                });
                let next = served.or(later.get(later.len() / 2).copied());
                info!(
                    resource = R::KIND.resource().plural,
                    from, "The API server no longer has that history"
                );
                match next.filter(|next| *next > from && expiries < TRIES_AFTER_EXPIRY) {
                    Some(next) => (from, expiries) = (next, expiries + 1),
                    None => return,
                }
                // The other replay may have shown when the claims were made, which is safer from expiry.
                if let Some(&needed) = wanted(cx).first().filter(|needed| **needed > from) {
                    from = needed;
                    cx.replays.of(R::KIND).tried.update(|tried| tried.map(|_| needed));
                }
            }
            Err(_) => {
                // What the server forgets during the pause says nothing of its pace.
                (expiries, oldest) = (0, Vec::new());
                sleep(PAUSE_AFTER_FAILURE).await;
            }
        }
    }
}

/// From the watch cache's `too old resource version: 1 (2345)`. A wrong guess can only cost a proof.
fn oldest_served(error: &ApiError) -> Option<Version> {
    proof::version(error.message.rsplit_once('(')?.1.trim_end_matches(')'))
}

/// `Ok` once the replay has reached the running watch.
async fn replay<R: Recorded>(cx: &Context, from: Version) -> ApiResult<()> {
    let (replay, is_open) = (cx.replays.of(R::KIND), Cell::new(false));
    // A 410 comes after the server has accepted the watch, so acceptance alone covers nothing.
    let open = || {
        if replay.tried.get().is_some() && !is_open.replace(true) {
            cx.history.borrow_mut().open(R::KIND, Watch::Replay, from);
        }
    };
    let each = |change: Change<R>| {
        replay.running.set(Some(Some(Instant::now())));
        if !matches!(change, Change::Alive) && replay.tried.get().is_some() {
            open();
            fold(cx, &change, Watch::Replay);
        }
        cx.replays.changed.raise();
    };
    let has_joined = async {
        cx.replays.changed.until(|| matches!(replay.running.get(), Some(Some(_)))).await;
        sleep(QUIET).await;
        open();
        cx.replays.changed.until(|| !cx.history.borrow().is_replaying(R::KIND)).await;
    };
    // A busy server closes a watch that falls behind, and may have forgotten `from` by the time of another try.
    let watch_and_resume = async {
        let (scope, mut version) = (Scope::default(), from.to_string());
        loop {
            METRICS.replayed_watches.inc();
            let before = version.clone();
            cx.clients.api.watch(&scope, &mut version, &each).await?;
            if is_open.get() && !cx.history.borrow().is_replaying(R::KIND) {
                return Ok(());
            }
            if version == before {
                return Err(ApiError::new(ErrorKind::Unavailable, "the replay ended early"));
            }
        }
    };
    tokio::select! {
        biased;
        outcome = watch_and_resume => outcome,
        () = has_joined => Ok(()),
    }
}
