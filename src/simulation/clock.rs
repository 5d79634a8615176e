//! The virtual clock of one history.

use std::cell::Cell;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

thread_local! {
    static START: Cell<Option<Instant>> = const { Cell::new(None) };
}

pub fn start() {
    START.set(Some(Instant::now()));
}

pub fn age() -> Duration {
    START.get().map_or(Duration::ZERO, |start| start.elapsed())
}

pub fn now() -> Timestamp {
    Timestamp::from_second(1_800_000_000).unwrap() + age()
}

pub fn is_ahead(time: Option<Instant>) -> bool {
    time.is_some_and(|time| time > Instant::now())
}
