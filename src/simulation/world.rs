//! All that exists in one history.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

use super::audit::Audit;
use super::cloud::Cloud;
use super::store::Store;
use crate::model::Kind;

thread_local! {
    static START: Cell<Option<Instant>> = const { Cell::new(None) };
}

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

impl World {
    pub fn new() -> Self {
        START.set(Some(Instant::now()));
        Self {
            store: Store::default(),
            cloud: Cloud::default(),
            audit: Audit::default(),
            weather: RefCell::default(),
        }
    }
}

pub fn age() -> Duration {
    START.get().map_or(Duration::ZERO, |start| start.elapsed())
}

pub fn now() -> Timestamp {
    Timestamp::from_second(1_800_000_000).unwrap() + age()
}

pub fn is_ahead(time: Option<Instant>) -> bool {
    time.is_some_and(|time| time > Instant::now())
}

pub fn chance(probability: f64) -> bool {
    fastrand::f64() < probability
}

/// Up to `longest` seconds, with short spans as likely as long ones are.
pub fn some_time(longest: f64) -> Duration {
    Duration::from_secs_f64((longest * 1000.0).powf(fastrand::f64()) / 1000.0)
}

pub fn seconds(range: std::ops::Range<u64>) -> Duration {
    Duration::from_secs(fastrand::u64(range))
}
