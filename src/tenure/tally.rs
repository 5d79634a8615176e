//! What the workers note between attempts, and the view cannot show.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

#[derive(Default)]
pub struct Tally {
    /// By the PV's name.
    pub blocked: BTreeMap<Rc<str>, Blocked>,
    /// The UIDs of the claims whose volume exists, and whose PV could not be saved.
    pub unsaved: BTreeSet<Rc<str>>,
}

/// Why a PV that should go is still there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blocked {
    Attached,
    Secret,
    Driver,
    DriverError,
    Api,
    Intent,
    Invalid,
    NotReleased,
}

impl Blocked {
    /// The metrics' label values.
    pub const LABELS: [(Self, &str); 8] = [
        (Self::Attached, "attached"),
        (Self::Secret, "secret"),
        (Self::Driver, "driver_down"),
        (Self::DriverError, "driver_error"),
        (Self::Api, "api"),
        (Self::Intent, "intent"),
        (Self::Invalid, "invalid"),
        (Self::NotReleased, "not_released"),
    ];
}
