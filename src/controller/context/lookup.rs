//! Finds the PVs that have a name, a handle or a claim, by a consistent list. Questions that wait together share one.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use crate::cluster::{Api, ApiError, ApiResult, ErrorKind, Scope};
use crate::model::{Key, Pv};
use crate::plan::handle::VolumeHandle;
use crate::plan::proof::{self, Version};
use crate::runtime::Signal;

#[derive(Default)]
pub struct PvLookup {
    waiting: RefCell<Vec<Question>>,
    asked: Signal,
    /// As in the latest `FoundPvs`. A watch that has not reached it is behind.
    pub newest: Cell<Version>,
}

#[derive(Default)]
pub struct FoundPvs {
    pub pvs: Vec<Rc<Pv>>,
    /// The latest version of any PV of this driver in the list, found or not.
    pub newest: Version,
}

struct Question {
    names: Vec<String>,
    answer: oneshot::Sender<ApiResult<FoundPvs>>,
}

impl PvLookup {
    /// The PVs that have one of these as their name, their handle's name or their claim's key, as of a moment after
    /// the call.
    pub async fn find(&self, names: impl IntoIterator<Item = String>) -> ApiResult<FoundPvs> {
        let (answer, answered) = oneshot::channel();
        self.waiting.borrow_mut().push(Question { names: names.into_iter().collect(), answer });
        self.asked.raise();
        answered
            .await
            .unwrap_or_else(|_| Err(ApiError::new(ErrorKind::Unavailable, "the list of PVs was abandoned")))
    }

    /// Never returns.
    pub(super) async fn answer(&self, api: &Api, driver: &str) {
        loop {
            self.asked.until(|| !self.waiting.borrow().is_empty()).await;
            let (questions, began) = (self.waiting.take(), Instant::now());
            let mut found: BTreeMap<String, Vec<Rc<Pv>>> = questions
                .iter()
                .flat_map(|question| &question.names)
                .map(|name| (name.clone(), Vec::new()))
                .collect();
            let (mut newest, mut has_skipped) = (0, false);
            let collect = |pv: Option<Pv>| {
                let Some(pv) = pv.map(Rc::new) else { return has_skipped = true };
                let handle = VolumeHandle::of_volume(driver, &pv).map(|handle| handle.name);
                let version = proof::version(&pv.metadata.resource_version).filter(|_| handle.is_some());
                newest = newest.max(version.unwrap_or(0));
                let claim = pv.spec.claim_ref.as_ref().filter(|_| handle.is_some());
                let claim = claim.map(|claim| Key::new(&claim.namespace, &claim.name).to_string());
                for name in handle.iter().chain(&claim).chain([&pv.metadata.name]) {
                    if let Some(matches) = found.get_mut(name) {
                        matches.push(pv.clone());
                    }
                }
            };
            let listed = match api.list_with_gaps(&Scope::default(), collect).await {
                Ok(_) if has_skipped => {
                    Err(ApiError::new(ErrorKind::Invalid, "a PV cannot be decoded; the log names it"))
                }
                listed => listed,
            };
            if listed.is_ok() {
                self.newest.set(newest);
            }
            for Question { names, answer } in questions {
                let matches = names.iter().filter_map(|name| found.get(name)).flatten();
                let distinct = BTreeMap::from_iter(matches.map(|pv| (&pv.metadata.name, pv.clone())));
                _ = answer
                    .send(listed.clone().map(|_| FoundPvs { pvs: distinct.into_values().collect(), newest }));
            }
            // At most half of the time goes to listing.
            sleep(began.elapsed()).await;
        }
    }
}
