//! What an attempt would do for a PV now, found by the same steps less those that write.

use std::rc::Rc;

use super::{Attempt, Hold, Memory};
use crate::controller::context::Context;
use crate::model::Reason;
use crate::plan::ownership::Action;

pub enum Preview {
    /// The PV goes, and with it the volume of this id. `None` if another PV still needs the volume.
    Delete(Option<String>),
    /// With the cause.
    Waits(String),
    /// At most its finalizer changes.
    Nothing,
}

pub async fn preview(cx: &Context, name: Rc<str>) -> Preview {
    if cx.cache.borrow().volumes.action(&name) != Some(Action::Delete) {
        return Preview::Nothing;
    }
    let mut attempt = Attempt { cx, clients: &cx.clients, name, memory: Memory::default() };
    attempt.preview().await.unwrap_or_else(|hold| {
        Preview::Waits(hold.warning.unwrap_or_else(|| match hold.blocked {
            Reason::Attached => "it is still attached to a node".into(),
            _ => "the cluster is changing under it".into(),
        }))
    })
}

impl Attempt<'_> {
    async fn preview(&mut self) -> Result<Preview, Hold> {
        match self
            .read()
            .await?
            .filter(|volume| self.clients.ownership.action(volume) == Some(Action::Delete))
        {
            Some(volume) => Ok(Preview::Delete(self.clear_for_deletion(&volume).await?.map(|(id, _)| id))),
            None => Ok(Preview::Nothing),
        }
    }
}
