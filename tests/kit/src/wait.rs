//! Polling that names what it waited for when it gives up.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// Long enough for a loaded machine. Only a failing test waits this long.
pub const PATIENCE: Duration = seconds(60);

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// What a check may return: `bool`, or an `Option` whose value the wait hands back.
pub trait Progress {
    type Done;
    fn done(self) -> Option<Self::Done>;
}

impl Progress for bool {
    type Done = ();
    fn done(self) -> Option<()> {
        self.then_some(())
    }
}

impl<T> Progress for Option<T> {
    type Done = T;
    fn done(self) -> Option<T> {
        self
    }
}

#[track_caller]
pub fn wait<P: Progress>(what: &str, check: impl FnMut() -> P) -> P::Done {
    wait_up_to(PATIENCE, what, check)
}

#[track_caller]
pub fn wait_up_to<P: Progress>(limit: Duration, what: &str, mut check: impl FnMut() -> P) -> P::Done {
    let start = Instant::now();
    loop {
        if let Some(done) = check().done() {
            return done;
        }
        assert!(start.elapsed() < limit, "waited {limit:?} for {what}");
        sleep((start.elapsed() / 10).clamp(Duration::from_millis(20), Duration::from_millis(250)));
    }
}

/// Checks that something stays true, for tests of what must not happen.
#[track_caller]
pub fn holds_for(span: Duration, what: &str, mut check: impl FnMut() -> bool) {
    let start = Instant::now();
    loop {
        assert!(check(), "after {:?} it is no longer true that {what}", start.elapsed());
        if start.elapsed() >= span {
            return;
        }
        sleep(Duration::from_millis(100));
    }
}
