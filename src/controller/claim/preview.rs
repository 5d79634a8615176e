//! What an attempt would do for a claim now, found by the same steps less those that write.

use std::rc::Rc;

use super::examine::Plan;
use super::prepare::Purpose;
use super::{Attempt, Hold, Memory, Turns};
use crate::controller::context::Context;
use crate::model::Reason;
use crate::plan::intent::{Intent, Parameters};
use crate::plan::ownership::assigned_node;

pub enum Preview {
    Request(Box<Intent>, Parameters),
    /// With the cause.
    Reschedule(String),
    Waits(String),
    /// The claim has its PV, or is not ours to serve as it is.
    Nothing,
}

pub async fn preview(cx: &Context, uid: Rc<str>) -> Preview {
    let turns = Turns::default();
    Attempt::new(cx, &turns, uid, Memory::default()).preview().await.unwrap_or_else(|hold| {
        match (hold.warning, hold.waiting) {
            (Some(warning), _) => Preview::Waits(warning),
            (None, Reason::Binding | Reason::Elsewhere) => Preview::Nothing,
            (None, Reason::Class) => Preview::Waits("its storageclass is not found".into()),
            (None, Reason::NoNode) => Preview::Waits("no node has taken it yet".into()),
            (None, _) => Preview::Waits("the cluster is changing under it".into()),
        }
    })
}

impl Attempt<'_> {
    async fn preview(&mut self) -> Result<Preview, Hold> {
        let claim = self.claim.clone().ok_or(Hold::NOT_OURS)?;
        let class = self.class_of(&claim)?;
        if self.clients.config.node.is_some() && assigned_node(&claim).is_none() {
            return Err(Hold { waiting: Reason::NoNode, ..Hold::NOT_OURS });
        }
        self.require_turn(&claim, &class).await?;
        Ok(match self.plan(&claim, &class, Purpose::Trial).await? {
            Plan::Populator => Preview::Nothing,
            Plan::Reschedule { cause, .. } => Preview::Reschedule(cause),
            Plan::Request(prepared) => Preview::Request(Box::new(prepared.intent), prepared.parameters),
        })
    }
}
