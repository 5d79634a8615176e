//! A request that is fixed until the driver settles it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use tokio::time::Instant;

use crate::journal::IntentId;
use crate::model::Secret;
use crate::plan::intent::{Intent, Parameters};

pub struct Pin {
    pub ticket: IntentId,
    pub intent: Rc<Intent>,
    pub parameters: Parameters,
    /// As last read, for when the Secret is gone.
    pub secret: RefCell<Secret>,
    pub origin: Origin,
    /// How many times this process has sent the request.
    pub calls: Cell<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    /// Opened by this process, at that time.
    Own(Instant),
    /// Rebuilt from the journal. A page can be forged, so the live class has a say in the reclaim policy.
    Recovered { class_policy: String },
}

impl Pin {
    pub fn new(
        ticket: IntentId,
        intent: Rc<Intent>,
        parameters: Parameters,
        secret: Secret,
        origin: Origin,
    ) -> Rc<Self> {
        Rc::new(Self {
            ticket,
            intent,
            parameters,
            secret: RefCell::new(secret),
            origin,
            calls: Cell::new(0),
        })
    }

    pub fn is_recovered(&self) -> bool {
        matches!(self.origin, Origin::Recovered { .. })
    }

    /// The request may have reached the driver.
    pub fn is_sent(&self) -> bool {
        self.calls.get() > 0 || self.is_recovered()
    }
}
