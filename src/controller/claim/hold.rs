//! How an attempt ends: what the claim now waits for, what its owner is told, and when to try again.

use std::fmt::Display;

use crate::cluster::{ApiError, ErrorKind};
use crate::model::Reason;
use crate::runtime::Requeue;

#[derive(Clone, Debug, PartialEq)]
pub struct Hold {
    pub waiting: Reason,
    pub warning: Option<String>,
    pub next: Requeue,
}

impl Hold {
    /// The claim has its PV, and is the PV controller's to bind.
    pub const SERVED: Self = Self::quiet(Reason::Binding, Requeue::Done);
    /// Nothing is asked of us unless the claim changes.
    pub const NOT_OURS: Self = Self::quiet(Reason::Elsewhere, Requeue::Done);
    /// The same, or unless its class is made anew.
    pub const NOT_BY_THIS_CLASS: Self = Self::quiet(Reason::Elsewhere, Requeue::IDLE);

    pub const fn quiet(waiting: Reason, next: Requeue) -> Self {
        Self { waiting, warning: None, next }
    }

    pub fn failed(waiting: Reason, warning: impl Into<String>) -> Self {
        Self { waiting, warning: Some(warning.into()), next: Requeue::Retry }
    }

    /// The claim or its class asks for the impossible.
    pub fn invalid(warning: impl Display) -> Self {
        Self::failed(Reason::Invalid, warning.to_string())
    }

    /// For a cause whose end no watch will report.
    pub fn polled(waiting: Reason, warning: impl Into<String>) -> Self {
        Self::failed(waiting, warning).then(Requeue::Poll)
    }

    pub fn api(doing: impl Display, error: &ApiError) -> Self {
        let waiting = if error.kind == ErrorKind::Forbidden { Reason::Permissions } else { Reason::Api };
        Self::polled(waiting, format!("{doing}: {error}"))
    }

    pub fn then(self, next: Requeue) -> Self {
        Self { next, ..self }
    }

    pub fn prefixed(self, prefix: &str) -> Self {
        Self { warning: self.warning.map(|warning| format!("{prefix}: {warning}")), ..self }
    }
}
