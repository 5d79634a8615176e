//! Finds the PVs that stand for a disk, by a consistent list. Questions that wait together share one list.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use crate::cluster::{Api, ApiError, ApiResult, ErrorKind, Scope};
use crate::model::Pv;
use crate::plan::disk::VolumeHandle;
use crate::runtime::Signal;

#[derive(Default)]
pub struct Scans {
    waiting: RefCell<Vec<Question>>,
    asked: Signal,
}

struct Question {
    /// Of a PV or of a disk. A PV that has any of them is part of the answer.
    names: Vec<String>,
    answer: oneshot::Sender<ApiResult<Vec<Rc<Pv>>>>,
}

impl Scans {
    /// At least the PVs that have this name or one of these disks, as of a moment after the call.
    pub async fn find(&self, volume: &str, disks: &[VolumeHandle]) -> ApiResult<Vec<Rc<Pv>>> {
        let names = disks.iter().map(|disk| disk.name.clone()).chain([volume.to_owned()]).collect();
        let (answer, answered) = oneshot::channel();
        self.waiting.borrow_mut().push(Question { names, answer });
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
            let collect = |volume: Pv| {
                let (disk, volume) = (VolumeHandle::of_volume(driver, &volume), Rc::new(volume));
                for name in disk.iter().map(|disk| &disk.name).chain([&volume.metadata.name]) {
                    if let Some(matches) = found.get_mut(name) {
                        matches.push(volume.clone());
                    }
                }
            };
            let listed = api.list(&Scope::default(), collect).await;
            for Question { names, answer } in questions {
                let matches = names.iter().filter_map(|name| found.get(name)).flatten().cloned();
                _ = answer.send(listed.clone().map(|_| matches.collect()));
            }
            // At most half of the time goes to listing.
            sleep(began.elapsed()).await;
        }
    }
}
