//! Logs, metrics and health.

pub mod health;
pub mod http;
pub mod logs;
pub mod metrics;
