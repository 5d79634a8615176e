//! How an attempt ends: what the claim now waits for, what its owner is told, and when to try again.

use std::fmt::Display;

use crate::cluster::{ApiError, Fault};
use crate::view::Waiting;
use crate::work::Next;

#[derive(Clone, Debug, PartialEq)]
pub struct Hold {
    pub waiting: Waiting,
    pub warning: Option<String>,
    pub next: Next,
}

impl Hold {
    /// The claim has its PV, and is the PV controller's to bind.
    pub const SERVED: Self = Self::quiet(Waiting::Binding, Next::Done);
    /// Nothing is asked of us unless the claim changes.
    pub const NOT_OURS: Self = Self::quiet(Waiting::Elsewhere, Next::Done);
    /// The same, or unless its class is made anew.
    pub const NOT_BY_THIS_CLASS: Self = Self::quiet(Waiting::Elsewhere, Next::IDLE);

    pub const fn quiet(waiting: Waiting, next: Next) -> Self {
        Self { waiting, warning: None, next }
    }

    pub fn failed(waiting: Waiting, warning: impl Into<String>) -> Self {
        Self { waiting, warning: Some(warning.into()), next: Next::Retry }
    }

    /// The claim or its class asks for the impossible.
    pub fn invalid(warning: String) -> Self {
        Self::failed(Waiting::Invalid, warning)
    }

    /// For a cause whose end no watch will report.
    pub fn polled(waiting: Waiting, warning: impl Into<String>) -> Self {
        Self::failed(waiting, warning).then(Next::Poll)
    }

    pub fn api(doing: impl Display, error: &ApiError) -> Self {
        let waiting = if error.fault == Fault::Forbidden { Waiting::Rights } else { Waiting::Api };
        Self::polled(waiting, format!("{doing}: {error}"))
    }

    pub fn then(self, next: Next) -> Self {
        Self { next, ..self }
    }

    pub fn prefixed(self, prefix: &str) -> Self {
        Self { warning: self.warning.map(|warning| format!("{prefix}: {warning}")), ..self }
    }
}
