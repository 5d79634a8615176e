//! Why an attempt cannot go on: what blocks the PV, what is said about it, and when to try again.

use crate::cluster::ApiError;
use crate::cluster::feed::Feed;
use crate::tenure::Blocked;
use crate::work::Next;

pub struct Hold {
    pub blocked: Blocked,
    pub warning: Option<String>,
    pub next: Next,
}

impl Hold {
    pub fn quiet(blocked: Blocked, next: Next) -> Self {
        Self { blocked, warning: None, next }
    }

    pub fn failed(blocked: Blocked, warning: impl Into<String>, next: Next) -> Self {
        Self { blocked, warning: Some(warning.into()), next }
    }

    pub fn invalid(warning: String) -> Self {
        Self::failed(Blocked::Invalid, warning, Next::Retry)
    }

    pub fn api(doing: &str, error: &ApiError) -> Self {
        Self::failed(Blocked::Api, format!("{doing}: {error}"), Next::Poll)
    }

    /// Waits for the feed, and says why if it keeps failing.
    pub fn feed(feed: &Feed) -> Self {
        Self { blocked: Blocked::Api, warning: feed.complaint(), next: Next::IDLE }
    }
}
