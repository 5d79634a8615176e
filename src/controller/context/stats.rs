//! What the workers note between attempts, and the view cannot show.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use crate::model::Reason;

#[derive(Default)]
pub struct Stats {
    /// By the PV's name.
    pub blocked: BTreeMap<Rc<str>, Reason>,
    /// The UIDs of the claims whose volume exists, and whose PV could not be saved.
    pub unsaved: BTreeSet<Rc<str>>,
}
