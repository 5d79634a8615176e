//! Why an attempt cannot go on: what blocks the PV, what is said about it, and when to try again.

use crate::cluster::ApiError;
use crate::cluster::watcher::Watcher;
use crate::model::Reason;
use crate::runtime::Requeue;

pub struct Hold {
    pub blocked: Reason,
    pub warning: Option<String>,
    pub next: Requeue,
}

impl Hold {
    pub fn quiet(blocked: Reason, next: Requeue) -> Self {
        Self { blocked, warning: None, next }
    }

    pub fn failed(blocked: Reason, warning: impl Into<String>, next: Requeue) -> Self {
        Self { blocked, warning: Some(warning.into()), next }
    }

    pub fn invalid(warning: impl ToString) -> Self {
        Self::failed(Reason::Invalid, warning.to_string(), Requeue::Retry)
    }

    pub fn api(doing: &str, error: &ApiError) -> Self {
        Self::failed(Reason::Api, format!("{doing}: {error}"), Requeue::Poll)
    }

    /// Waits for the feed, and says why if it keeps failing.
    pub fn feed(feed: &Watcher) -> Self {
        Self { blocked: Reason::Api, warning: feed.last_error(), next: Requeue::IDLE }
    }
}
