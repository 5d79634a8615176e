//! Which of the needed rights we hold, kept current by access reviews.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{info, warn};

use super::api::Api;
use super::backend::Permission;
use super::needs::{NEEDS_BEFORE_WORK, RequiredPermission};
use crate::model::Kind;
use crate::model::Reason;
use crate::runtime::Signal;
use crate::runtime::health::{Condition, Health};
use crate::runtime::metrics::METRICS;

const ROUTINE_REVIEW: Duration = Duration::from_secs(14);
const URGENT_REVIEW: Duration = Duration::from_secs(2);

pub struct Permissions {
    needs: Vec<RequiredPermission>,
    denied: RefCell<BTreeSet<Permission>>,
    /// Not asked yet, or asked without an answer. Until then a right counts as held.
    unknown: RefCell<BTreeSet<Permission>>,
    basics_asked: Cell<bool>,
    pub changed: Signal,
}

impl Permissions {
    pub fn new(needs: Vec<RequiredPermission>) -> Self {
        Self {
            unknown: RefCell::new(needs.iter().map(|need| need.right.clone()).collect()),
            needs,
            denied: RefCell::default(),
            basics_asked: Cell::new(false),
            changed: Signal::default(),
        }
    }

    pub fn lacks(&self, verb: &str, kind: Kind) -> bool {
        self.denied.borrow().iter().any(|right| right.verb == verb && right.kind == kind)
    }

    /// Unlike `!lacks`, false until a review has said yes.
    pub fn holds(&self, verb: &str, kind: Kind) -> bool {
        !self.lacks(verb, kind)
            && !self.unknown.borrow().iter().any(|right| right.verb == verb && right.kind == kind)
    }

    /// It has been asked whether PVs can be created and patched.
    pub fn are_basics_asked(&self) -> bool {
        self.basics_asked.get()
    }

    /// Never returns. An open watch outlives its authorization, so `vigilant` also asks now and then, unprompted,
    /// whether PVs can still be created; that is too many requests for one instance per node.
    pub async fn maintain(&self, api: &Api, health: &Health, vigilant: bool) {
        let basics = self.needs.iter().take(NEEDS_BEFORE_WORK);
        join_all(basics.map(|need| self.ask(api, &need.right))).await;
        self.basics_asked.set(true);
        self.changed.raise();
        self.review(api, |right| self.unknown.borrow().contains(right)).await;

        let mut routine = Instant::now() + ROUTINE_REVIEW;
        loop {
            self.report(health);
            let lacking = self.missing(true).into_iter().next().map(|need| &need.right);
            let turned = tokio::select! {
                biased;
                () = sleep_until(routine) => {
                    routine = Instant::now() + ROUTINE_REVIEW;
                    let sentinel = vigilant.then(|| Permission::new("create", Kind::Pv));
                    self.review(api, |right| !self.is_known_held(right) || sentinel.as_ref() == Some(right)).await
                }
                () = sleep(URGENT_REVIEW), if lacking.is_some() && vigilant => {
                    self.review(api, |right| Some(right) == lacking).await
                }
                kinds = api.refused_kinds() => {
                    let doubted = |right: &Permission| kinds.contains(&right.kind) && !self.denied.borrow().contains(right);
                    let turned = self.review(api, doubted).await;
                    if !turned {
                        sleep(URGENT_REVIEW).await;
                    }
                    turned
                }
            };
            // Rights come and go by the role, so one change suggests more.
            if turned {
                self.report(health);
                self.review(api, |_| true).await;
            }
        }
    }

    fn is_known_held(&self, right: &Permission) -> bool {
        !self.denied.borrow().contains(right) && !self.unknown.borrow().contains(right)
    }

    /// One at a time, to leave the rate limit to other work. Says whether any answer was news.
    async fn review(&self, api: &Api, chosen: impl Fn(&Permission) -> bool) -> bool {
        let mut turned = false;
        for need in &self.needs {
            if chosen(&need.right) {
                let Some(news) = self.ask(api, &need.right).await else { break };
                turned |= news;
            }
        }
        turned
    }

    async fn ask(&self, api: &Api, right: &Permission) -> Option<bool> {
        let Ok(allowed) = api.may(right).await else {
            self.unknown.borrow_mut().insert(right.clone());
            return None;
        };
        let was_unknown = self.unknown.borrow_mut().remove(right);
        let mut denied = self.denied.borrow_mut();
        let news = if allowed { denied.remove(right) } else { denied.insert(right.clone()) };
        if news {
            match self.needs.iter().find(|need| need.right == *right).and_then(|need| need.feature) {
                _ if allowed => info!(%right, "A missing right has been granted"),
                Some(costs) => warn!(%right, costs, "An optional right is missing"),
                None => {
                    warn!(%right, "A required right is missing; `csi-provisioner doctor` prints the rule to apply")
                }
            }
        }
        if news || was_unknown {
            self.changed.raise();
        }
        Some(news)
    }

    fn missing(&self, required: bool) -> Vec<&RequiredPermission> {
        let denied = self.denied.borrow();
        self.needs
            .iter()
            .filter(|need| need.feature.is_none() == required && denied.contains(&need.right))
            .collect()
    }

    fn report(&self, health: &Health) {
        let listed = |required| {
            let permissions: BTreeSet<String> =
                self.missing(required).iter().map(|need| need.right.to_string()).collect();
            Vec::from_iter(permissions)
        };
        let sentence = |permissions: Vec<String>| {
            (!permissions.is_empty()).then(|| format!("may not {}", permissions.join(", ")))
        };
        METRICS.missing_rights.set(listed(true).len() as f64);
        health.set(Reason::Permissions, sentence(listed(true)).map(Condition::NotReady));
        health.set(Reason::OptionalPermissions, sentence(listed(false)).map(Condition::Degraded));
    }
}
