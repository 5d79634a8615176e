//! What any controller needs, on one thread: queues, delays and wake-ups; logs, metrics, health and the HTTP port.

mod delay;
pub mod health;
pub mod http;
pub mod logs;
pub mod metrics;
mod queue;
mod schedule;
mod signal;
mod tasks;

pub use delay::backoff;
use k8s_openapi::jiff::Timestamp;
pub use queue::Queue;
pub use schedule::Requeue;
pub use signal::Signal;
pub use tasks::{finish_all, run_all};

/// The wall clock. Intervals are measured on tokio's clock instead.
pub type Clock = fn() -> Timestamp;
