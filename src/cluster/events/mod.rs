//! Sends core/v1 events, behind the real work: one at a time while there is any, and a few at once after it.

mod series;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::debug;

use self::series::{Correlator, Occurrence};
use super::api::Api;
use super::backend::Event;
use super::{ApiResult, ErrorKind};
use crate::model::Reference;
use crate::model::config::RetryDelays;
use crate::runtime::metrics::METRICS;
use crate::runtime::{Clock, Signal, backoff};

const MOST_WAITING: usize = 25_000;
/// How long an event gives way to attempts that are under way.
const LONGEST_DEFERRAL: Duration = Duration::from_millis(200);
const DELAYS: RetryDelays =
    RetryDelays { first: Duration::from_millis(250), longest: Duration::from_secs(5) };
const TRIES: u32 = 15;
/// Events that go together share their system calls and wake-ups.
const MOST_AT_ONCE: usize = 8;

pub struct Recorder {
    component: String,
    clock: Clock,
    waiting: RefCell<VecDeque<(Instant, Occurrence)>>,
    sending: Cell<bool>,
    attempts: Cell<usize>,
    changed: Signal,
}

/// While one exists, new events wait a moment.
pub struct DeferEvents<'a>(&'a Recorder);

impl Drop for DeferEvents<'_> {
    fn drop(&mut self) {
        if self.0.attempts.replace(self.0.attempts.get() - 1) == 1 {
            self.0.changed.raise();
        }
    }
}

impl Recorder {
    pub fn new(component: String, clock: Clock) -> Self {
        let (waiting, sending, attempts, changed) = Default::default();
        Self { component, clock, waiting, sending, attempts, changed }
    }

    pub fn normal(&self, about: Reference, reason: &'static str, message: String) {
        self.record(about, false, reason, message, None);
    }

    pub fn normal_from(&self, component: String, about: Reference, reason: &'static str, message: String) {
        self.record(about, false, reason, message, Some(component));
    }

    pub fn warning(&self, about: Reference, reason: &'static str, message: String) {
        self.record(about, true, reason, message, None);
    }

    fn record(
        &self,
        about: Reference,
        is_warning: bool,
        reason: &'static str,
        message: String,
        component: Option<String>,
    ) {
        let mut waiting = self.waiting.borrow_mut();
        if waiting.len() == MOST_WAITING {
            waiting.pop_front();
            METRICS.dropped_events.inc();
        }
        let occurrence = Occurrence { about, is_warning, reason, message, component, at: (self.clock)() };
        waiting.push_back((Instant::now(), occurrence));
        if waiting.len() == 1 {
            self.changed.raise();
        }
    }

    pub fn defer(&self) -> DeferEvents<'_> {
        self.attempts.set(self.attempts.get() + 1);
        DeferEvents(self)
    }

    pub async fn until_sent(&self) {
        self.changed.until(|| self.waiting.borrow().is_empty() && !self.sending.get()).await;
    }

    /// Never returns.
    pub async fn send(&self, api: &Api) {
        let mut correlator = Correlator::default();
        loop {
            let (since, occurrence) = self.changed.until_some(|| self.waiting.borrow_mut().pop_front()).await;
            self.sending.set(true);
            if since.elapsed() < LONGEST_DEFERRAL {
                _ = timeout_at(since + LONGEST_DEFERRAL, self.changed.until(|| self.attempts.get() == 0))
                    .await;
            }
            let batch = self.batch_from(occurrence).into_iter();
            let events = batch.filter_map(|occurrence| correlator.correlate(occurrence, &self.component));
            let outcomes = join_all(events.map(|event| deliver(api, event))).await;
            for error in outcomes.into_iter().filter_map(Result::err) {
                debug!(%error, "An event could not be sent");
                METRICS.dropped_events.inc();
            }
            self.sending.set(false);
            if self.waiting.borrow().is_empty() {
                self.waiting.borrow_mut().shrink_to(16);
                self.changed.raise();
            }
        }
    }

    /// It ends before a second event about one object, which keeps each object's events in order.
    fn batch_from(&self, first: Occurrence) -> Vec<Occurrence> {
        let (mut batch, waiting) = (vec![first], &mut *self.waiting.borrow_mut());
        while self.attempts.get() == 0 && batch.len() < MOST_AT_ONCE {
            let is_new = |about: &Reference| batch.iter().all(|each| each.about.name != about.name);
            let Some((_, next)) = waiting.pop_front_if(|(_, next)| is_new(&next.about)) else { break };
            batch.push(next);
        }
        batch
    }
}

async fn deliver(api: &Api, mut event: Event) -> ApiResult<()> {
    let mut failures = 0;
    loop {
        let Err(error) = api.put_event(&event).await else { return Ok(()) };
        match error.kind {
            ErrorKind::AlreadyExists => return Ok(()),
            // The event has expired, or was never stored.
            ErrorKind::NotFound if event.count > 1 => event.count = 1,
            // Some drivers' roles allow no patch, so a repeat becomes an event of its own.
            ErrorKind::Forbidden if event.count > 1 => {
                event.key.name += &format!("-{}", event.count);
                event.count = 1;
            }
            ErrorKind::Unavailable if failures < TRIES => {
                sleep(backoff(DELAYS, failures)).await;
                failures += 1;
            }
            _ => return Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::jiff::Timestamp;

    use super::*;

    fn next_batch(recorder: &Recorder) -> Vec<String> {
        let (_, first) = recorder.waiting.borrow_mut().pop_front().unwrap();
        recorder.batch_from(first).into_iter().map(|each| each.about.name).collect()
    }

    #[test]
    fn events_go_together_only_when_no_work_waits_and_never_two_of_one_object() {
        let recorder = Recorder::new("us".into(), Timestamp::now);
        for name in "abcbdefghijkl".chars() {
            recorder.normal(Reference { name: name.into(), ..Reference::default() }, "R", String::new());
        }
        let work = recorder.defer();
        assert_eq!(next_batch(&recorder).concat(), "a");
        drop(work);
        assert_eq!(next_batch(&recorder).concat(), "bc");
        assert_eq!(next_batch(&recorder).concat(), "bdefghij");
        assert_eq!(next_batch(&recorder).concat(), "kl");
    }
}
