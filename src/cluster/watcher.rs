//! A supervised list and watch of one kind, which outlives every kind of failure.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::api::Api;
use super::backend::{Change, Scope};
use super::error::{ApiError, ApiResult, ErrorKind};
use crate::model::config::RetryDelays;
use crate::model::{Kind, Record};
use crate::runtime::{Signal, backoff};

/// A watch that ends sooner counts as a failure, so that a proxy that closes each one causes no busy loop.
const SHORTEST_GOOD_WATCH: Duration = Duration::from_secs(1);
/// Fewer failures in a row than this are ordinary churn, such as an API server being replaced.
const FAILURES_WORTH_TELLING: u32 = 3;

pub enum Update<R> {
    /// Whatever is not put again before `ListEnds` has vanished.
    ListBegins,
    Put(R),
    Deleted(R),
    ListEnds,
    /// `is_listed`, `is_current` or `last_error` has changed.
    Status,
}

pub struct Watcher {
    pub kind: Kind,
    delays: RetryDelays,
    listed: Cell<bool>,
    watching: Cell<bool>,
    failures: Cell<u32>,
    trouble: RefCell<Option<ApiError>>,
    heard: Cell<Option<Instant>>,
    restart: Signal,
    changed: Signal,
}

impl Watcher {
    pub fn new(kind: Kind, longest_delay: Duration) -> Self {
        Self {
            kind,
            delays: RetryDelays { first: Duration::from_millis(200), longest: longest_delay },
            listed: Cell::new(false),
            watching: Cell::new(false),
            failures: Cell::new(0),
            trouble: RefCell::new(None),
            heard: Cell::new(None),
            restart: Signal::default(),
            changed: Signal::default(),
        }
    }

    /// A whole list has been read, though changes since may be missing.
    pub fn is_listed(&self) -> bool {
        self.listed.get()
    }

    /// Listed, and a watch is open.
    pub fn is_current(&self) -> bool {
        self.listed.get() && self.watching.get()
    }

    /// Why the feed keeps failing, if it does.
    pub fn last_error(&self) -> Option<String> {
        self.trouble
            .borrow()
            .as_ref()
            .map(|error| format!("cannot watch {}: {error}", self.kind.resource().plural))
    }

    /// For how long the server has said nothing. `None` if the feed is not being followed.
    pub fn silence(&self) -> Option<Duration> {
        self.heard.get().map(|heard| heard.elapsed())
    }

    pub async fn until_listed_or_failed(&self) {
        self.changed.until(|| self.is_listed() || self.failures.get() > 0).await;
    }

    pub fn list_again(&self) {
        self.listed.set(false);
        self.restart.raise();
    }

    /// Never returns.
    pub async fn follow<R: Record>(&self, api: &Api, scope: &Scope, mut apply: impl FnMut(Update<R>)) {
        self.heard.set(Some(Instant::now()));
        loop {
            tokio::select! {
                biased;
                () = self.restart.raised() => {}
                () = self.follow_from_scratch(api, scope, &mut apply) => {}
            }
        }
    }

    async fn follow_from_scratch<R: Record>(
        &self,
        api: &Api,
        scope: &Scope,
        apply: &mut dyn FnMut(Update<R>),
    ) {
        let (mut version, mut last_fault) = (None, None);
        loop {
            let result = match &mut version {
                None => self.list(api, scope, apply).await.map(|listed| version = Some(listed)),
                Some(version) => self.watch(api, scope, version, apply).await,
            };
            let Err(error) = result else { continue };
            if !matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Forbidden) {
                version = None;
            }
            // After an outage this means that the server is back, so the list need not wait.
            let is_back = last_fault.replace(error.kind) != Some(ErrorKind::Expired)
                && error.kind == ErrorKind::Expired;
            let earlier = self.failures.replace(self.failures.get().saturating_add(1));
            if earlier + 1 >= FAILURES_WORTH_TELLING || error.kind == ErrorKind::Forbidden {
                self.set_trouble(Some(error), apply);
            }
            self.changed.raise();
            sleep(backoff(self.delays, if is_back { 0 } else { earlier })).await;
        }
    }

    async fn list<R: Record>(
        &self,
        api: &Api,
        scope: &Scope,
        apply: &mut dyn FnMut(Update<R>),
    ) -> ApiResult<String> {
        self.listed.set(false);
        self.watching.set(false);
        apply(Update::ListBegins);
        let version = api.list(scope, |record| apply(Update::Put(record))).await?;
        self.listed.set(true);
        self.heard.set(Some(Instant::now()));
        apply(Update::ListEnds);
        apply(Update::Status);
        self.changed.raise();
        Ok(version)
    }

    async fn watch<R: Record>(
        &self,
        api: &Api,
        scope: &Scope,
        version: &mut String,
        apply: &mut dyn FnMut(Update<R>),
    ) -> ApiResult<()> {
        let started = Instant::now();
        let watching = api.watch(scope, version, |change| {
            self.heard.set(Some(Instant::now()));
            match change {
                Change::Bookmark(_) | Change::Undecodable(_) => {}
                Change::Added(record) | Change::Modified(record) => apply(Update::Put(record)),
                Change::Deleted(record) => apply(Update::Deleted(record)),
                Change::Alive if self.watching.replace(true) => {}
                Change::Alive => {
                    self.set_trouble(None, apply);
                    apply(Update::Status);
                }
            }
        });
        let result = watching.await;
        let lasted = self.watching.replace(false) && started.elapsed() >= SHORTEST_GOOD_WATCH;
        if lasted {
            self.failures.set(0);
        }
        match result {
            Ok(()) if !lasted => Err(ApiError::new(ErrorKind::Unavailable, "the watch was closed at once")),
            result => result,
        }
    }

    fn set_trouble<R: Record>(&self, trouble: Option<ApiError>, apply: &mut dyn FnMut(Update<R>)) {
        let before = self.trouble.replace(trouble.clone());
        let resource = R::KIND.resource().plural;
        match (before, trouble) {
            (None, None) => return,
            (Some(before), Some(error)) if before.kind == error.kind => return,
            (_, Some(error)) => warn!(resource, %error, "Cannot watch; trying again until it works"),
            (Some(_), None) => info!(resource, "Watching again"),
        }
        apply(Update::Status);
    }
}
