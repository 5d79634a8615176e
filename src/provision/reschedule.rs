//! Hands a claim back to the scheduler when its selected node is gone or full.

use super::{Attempt, Hold};
use crate::cluster::{ApiResult, Edit};
use crate::model::{Claim, CsiNode, Key, Kind, Node, names};
use crate::plan::ownership::assigned_node;
use crate::tenure::Topic;
use crate::view::Waiting;
use crate::work::{Next, digest};

impl Attempt<'_> {
    /// The claim's node and what is wrong with it, if it does not exist.
    pub(super) async fn check_selected_node(&self, claim: &Claim) -> Result<Option<(String, String)>, Hold> {
        let api = &self.base.api;
        let Some(node) = claim.selected_node().filter(|_| self.base.places_by_nodes()) else {
            return Ok(None);
        };
        self.listen(Topic::Node(digest(node)));
        if self.tenure.view.borrow().nodes.is_complete(node) {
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
            return Err(Hold::quiet(Waiting::Topology, Next::Poll));
        };
        Ok(Some((node.into(), cause)))
    }

    pub(super) async fn reschedule(&mut self, node: &str, cause: &str) -> Hold {
        let journal = &self.tenure.journal;
        // If the intent outlived the annotation, a crash would bring back a request for the old node.
        journal.flush(Some(&self.uid)).await;
        let Some(claim) = self.claim.as_ref().filter(|_| journal.open_for(&self.uid).is_none()) else {
            return Hold::failed(Waiting::Topology, cause);
        };
        match self.clear_node(&claim.metadata.key(), node).await {
            Ok(true) => {
                self.write_off("its claim was rescheduled after a request that had gone unanswered");
                Hold::failed(
                    Waiting::Topology,
                    format!("{cause}; the claim is handed back to be given another node"),
                )
            }
            Ok(false) => Hold::failed(Waiting::Topology, cause),
            Err(error) => Hold::api(format_args!("{cause}; the selected node cannot be cleared"), &error),
        }
    }

    /// False if the claim is no longer waiting for that node.
    async fn clear_node(&self, key: &Key, node: &str) -> ApiResult<bool> {
        let is_as_we_think = |claim: &Claim| {
            claim.metadata.uid == *self.uid && claim.is_unbound() && assigned_node(claim) == Some(node)
        };
        let Some(claim) = self.base.api.get::<Claim>(key).await?.filter(is_as_we_think) else {
            return Ok(false);
        };
        self.base
            .api
            .edit(Kind::Claim, &claim.metadata, Edit::RemoveAnnotation(names::SELECTED_NODE))
            .await?;
        Ok(true)
    }
}
