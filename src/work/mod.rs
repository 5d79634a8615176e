//! Scheduling: queues, delays and wake-ups, on one thread.

mod delay;
mod queue;
mod schedule;
mod signal;
mod tasks;

use std::hash::{DefaultHasher, Hash, Hasher};

pub use delay::backoff;
use k8s_openapi::jiff::Timestamp;
pub use queue::Queue;
pub use schedule::Next;
pub use signal::Signal;
pub use tasks::{finish_all, run_all};

/// The wall clock. Intervals are measured on tokio's clock instead.
pub type Clock = fn() -> Timestamp;

/// Stands for a value in memory. It may differ between builds, so it is never stored.
pub fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
