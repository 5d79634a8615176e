//! All that exists in one history.

use std::cell::RefCell;
use std::collections::BTreeMap;

use tokio::time::Instant;

use super::audit::Audit;
use super::cloud::Cloud;
use super::store::Store;
use crate::model::Kind;

#[derive(Default)]
pub struct World {
    pub store: Store,
    pub cloud: Cloud,
    pub audit: Audit,
    pub weather: RefCell<Weather>,
}

/// What is going wrong just now. The default is nothing.
#[derive(Default)]
pub struct Weather {
    /// The chance that an API request is lost, slow, or of unknown outcome.
    pub api_trouble: f64,
    /// The chance that a driver call goes wrong.
    pub driver_trouble: f64,
    pub api_down_until: Option<Instant>,
    pub driver_down_until: Option<Instant>,
    /// A verb, or all of them, on a kind.
    pub forbidden: Option<(Option<&'static str>, Kind)>,
    /// Watches that stay open and deliver nothing until then.
    pub stalls: BTreeMap<Kind, Instant>,
}
