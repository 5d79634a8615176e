//! Puts the parts together. Nothing is spawned: dropping a future stops all the work below it.
//!
//! `process` gives the sidecar the real world, `Sidecar` follows the driver, `lead` the election, and `work` runs
//! one spell of work.

mod lead;
pub mod process;
mod work;

use std::cell::RefCell;
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::time::Duration;

use futures::FutureExt;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::capacity::{self, Publisher};
use crate::cluster::election::Identity;
use crate::cluster::{Api, Backend, Client};
use crate::config::Config;
use crate::driver::{Endpoint, Link};
use crate::journal::Legacy;
use crate::model::Key;
use crate::observe::health::Health;
use crate::tenure::{Base, Tenure, clear_gauges};
use crate::work::{Clock, run_all};

const LAST_EVENTS: Duration = Duration::from_secs(1);

/// All that the sidecar knows of the world. The simulation supplies its own.
pub struct Surroundings {
    pub backend: Rc<dyn Backend>,
    /// The same server, under a rate limit that no other work can exhaust.
    pub election_backend: Rc<dyn Backend>,
    /// The same server, under the rate limit for capacity objects. Without it none are published.
    pub capacity: Option<Client>,
    pub endpoint: Rc<dyn Endpoint>,
    pub clock: Clock,
    pub hostname: String,
    pub identity: fn(&str, &Key) -> Identity,
}

pub struct Sidecar {
    config: Rc<Config>,
    around: Surroundings,
    pub health: Rc<Health>,
    /// Asks it to finish what it is doing, and return.
    pub stop: CancellationToken,
    tenure: RefCell<Weak<Tenure>>,
    publisher: RefCell<Weak<Publisher>>,
    legacy: RefCell<Legacy>,
}

/// Why a spell of work has ended.
#[derive(PartialEq)]
enum End {
    Stopped,
    CapabilitiesChanged,
    /// With the cause.
    Deposed(String),
}

impl Sidecar {
    pub fn new(config: Config, around: Surroundings) -> Self {
        let (health, stop, tenure, publisher, legacy) = Default::default();
        Self { config: Rc::new(config), around, health, stop, tenure, publisher, legacy }
    }

    /// Brings the gauges up to date, for a scrape.
    pub fn measure(&self) {
        self.tenure.borrow().upgrade().map_or_else(clear_gauges, |tenure| tenure.measure());
        if self.config.capacity.is_some() {
            capacity::measure(self.publisher.borrow().upgrade().as_deref());
        }
    }

    /// Returns when it has been stopped, or with an error if another driver has taken over the socket.
    pub async fn run(&self) -> Result<(), String> {
        let link = Rc::new(Link::default());
        let mut serve = pin!(async { while self.serve_driver(&link).await != End::Stopped {} });
        let change = tokio::select! {
            biased;
            change = link.maintain(&*self.around.endpoint, &self.health, self.around.clock) => change,
            () = &mut serve => return Ok(()),
        };
        // An orderly stop names what is unsettled, and releases the Lease.
        self.stop.cancel();
        serve.await;
        Err(change)
    }

    async fn serve_driver(&self, link: &Rc<Link>) -> End {
        let Some(profile) = self.stop.run_until_cancelled(link.profile()).await else { return End::Stopped };
        let Surroundings { backend, clock, hostname, .. } = &self.around;
        let api = Api::new(backend.clone());
        let base = Rc::new(Base::new(
            self.config.clone(),
            api,
            link.clone(),
            self.health.clone(),
            *clock,
            profile,
            hostname,
        ));
        let serve = async {
            let end = match &self.config.election {
                Some(election) => self.lead(&base, election).await,
                None => self.work(&base, None, std::future::pending()).await,
            };
            _ = timeout(LAST_EVENTS, base.events.until_sent()).await;
            end
        };
        let upkeep = [
            base.rights.maintain(&base.api, &base.health, self.config.node.is_none()).boxed_local(),
            base.events.send(&base.api).boxed_local(),
        ];
        tokio::select! {
            biased;
            end = serve => end,
            never = run_all(upkeep) => match never {},
        }
    }
}
