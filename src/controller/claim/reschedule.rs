//! Hands a claim back to the scheduler when its selected node is gone or full.

use super::{Attempt, Hold};
use crate::cluster::{ApiResult, Edit};
use crate::controller::context::Trigger;
use crate::model::Reason;
use crate::model::{Claim, CsiNode, Key, Kind, Node, names};
use crate::plan::ownership::assigned_node;
use crate::runtime::{Requeue, digest};

impl Attempt<'_> {
    /// The claim's node and what is wrong with it, if it does not exist.
    pub(super) async fn check_selected_node(&self, claim: &Claim) -> Result<Option<(String, String)>, Hold> {
        let api = &self.clients.api;
        let Some(node) = claim.selected_node().filter(|_| self.clients.places_by_nodes()) else {
            return Ok(None);
        };
        self.wake_on(Trigger::Node(digest(node)));
        if self.cx.cache.borrow().nodes.is_complete(node) {
            return Ok(None);
        }
        // The view can lag behind a brand-new node.
        let (key, unreadable) =
            (Key::global(node), |error| Hold::api(format_args!("cannot read the node {node}"), &error));
        let cause = if api.get::<Node>(&key).await.map_err(unreadable)?.is_none() {
            format!("failed to get target node: node {node:?} not found")
        } else if api.get::<CsiNode>(&key).await.map_err(unreadable)?.is_none() {
            format!("failed to get selected CSINode {node}: csinode {node:?} not found")
        } else {
            return Err(Hold::quiet(Reason::Topology, Requeue::Poll));
        };
        Ok(Some((node.into(), cause)))
    }

    pub(super) async fn reschedule(&mut self, node: &str, cause: &str) -> Hold {
        let journal = &self.cx.journal;
        // If the intent outlived the annotation, a crash would bring back a request for the old node.
        journal.flush(Some(&self.uid)).await;
        let Some(claim) = self.claim.as_ref().filter(|_| journal.open_for(&self.uid).is_none()) else {
            return Hold::failed(Reason::Topology, cause);
        };
        match self.clear_node(&claim.metadata.key(), node).await {
            Ok(true) => {
                self.write_off("its claim was rescheduled after a request that had gone unanswered");
                Hold::failed(
                    Reason::Topology,
                    format!("{cause}; the claim is handed back to be given another node"),
                )
            }
            Ok(false) => Hold::failed(Reason::Topology, cause),
            Err(error) => Hold::api(format_args!("{cause}; the selected node cannot be cleared"), &error),
        }
    }

    /// False if the claim is no longer waiting for that node.
    async fn clear_node(&self, key: &Key, node: &str) -> ApiResult<bool> {
        let is_as_we_think = |claim: &Claim| {
            claim.metadata.uid == *self.uid && claim.is_unbound() && assigned_node(claim) == Some(node)
        };
        let Some(claim) = self.clients.api.get::<Claim>(key).await?.filter(is_as_we_think) else {
            return Ok(false);
        };
        self.clients
            .api
            .edit(Kind::Claim, &claim.metadata, Edit::RemoveAnnotation(names::SELECTED_NODE))
            .await?;
        Ok(true)
    }
}
