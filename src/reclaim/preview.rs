//! What an attempt would do for a PV now, found by the same steps less those that write.

use std::rc::Rc;

use super::{Attempt, Hold, Memory};
use crate::plan::ownership::Chore;
use crate::tenure::{Blocked, Tenure};

pub enum Preview {
    /// The PV goes, and with it the volume of this id. `None` if another PV still needs the volume.
    Delete(Option<String>),
    /// With the cause.
    Waits(String),
    /// At most its finalizer changes.
    Nothing,
}

pub async fn preview(tenure: &Tenure, name: Rc<str>) -> Preview {
    if tenure.view.borrow().volumes.chore(&name) != Some(Chore::Delete) {
        return Preview::Nothing;
    }
    let mut attempt = Attempt { tenure, base: &tenure.base, name, memory: Memory::default() };
    attempt.preview().await.unwrap_or_else(|hold| {
        Preview::Waits(hold.warning.unwrap_or_else(|| match hold.blocked {
            Blocked::Attached => "it is still attached to a node".into(),
            _ => "the cluster is changing under it".into(),
        }))
    })
}

impl Attempt<'_> {
    async fn preview(&mut self) -> Result<Preview, Hold> {
        match self.read().await?.filter(|volume| self.base.ownership.chore(volume) == Some(Chore::Delete)) {
            Some(volume) => Ok(Preview::Delete(self.clear_for_deletion(&volume).await?.map(|(id, _)| id))),
            None => Ok(Preview::Nothing),
        }
    }
}
