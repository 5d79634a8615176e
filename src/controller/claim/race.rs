//! In node deployment, the race of all instances for an Immediate claim. Waits are timers, and hold no worker.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use super::prepare::Purpose;
use super::{Attempt, Hold};
use crate::cluster::{Edit, ErrorKind};
use crate::model::Reason;
use crate::model::config::NodeDeployment;
use crate::model::csi;
use crate::model::quantity;
use crate::model::{Claim, Class, Kind, Map, names};
use crate::plan::source::{Content, Source};
use crate::plan::topology;
use crate::runtime::Requeue;

/// The first round is left silent for a fitter node to win. After that, often enough that the event does not expire.
const ROUNDS_PER_EVENT: u32 = 32;
/// However short the flags make the waits, a claim that fits nowhere must not become a busy loop.
const SHORTEST_REPEAT: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Race {
    round: u32,
    due: Option<Instant>,
}

/// `chance` is uniform in [0, 1).
fn wait_before(round: u32, node: &NodeDeployment, chance: f64) -> Duration {
    let full = node.base_delay.saturating_mul(2u32.saturating_pow(round)).min(node.max_delay);
    let wait = full.saturating_sub(node.base_delay.mul_f64(chance));
    if round == 0 { wait } else { wait.max(SHORTEST_REPEAT) }
}

impl Race {
    /// How long this round still has to wait.
    fn remaining(&mut self, node: &NodeDeployment, now: Instant) -> Duration {
        let due = *self.due.get_or_insert_with(|| now + wait_before(self.round, node, fastrand::f64()));
        due.saturating_duration_since(now)
    }
}

impl Attempt<'_> {
    pub(super) async fn race(&mut self, node: &NodeDeployment, claim: &Claim, class: &Rc<Class>) -> Hold {
        if !class.is_immediate() || !node.immediate_binding || claim.metadata.is_deleting() {
            return Hold::NOT_BY_THIS_CLASS;
        }
        let remaining = self.memory.race.remaining(node, Instant::now());
        if !remaining.is_zero() {
            return Hold::quiet(Reason::NoNode, Requeue::After(remaining));
        }
        let unfitness = self.unfitness(node, claim, class).await;
        // Bids that queued for the rate limit would be stale when sent, and would delay the claims already won.
        let turn = self.turns.bid.try_lock();
        if unfitness.is_none() && turn.is_err() {
            let wait = wait_before(0, node, fastrand::f64()).max(SHORTEST_REPEAT);
            self.memory.race.due = Some(Instant::now() + wait);
            return Hold::quiet(Reason::NoNode, Requeue::After(wait));
        }
        let round = self.memory.race.round;
        self.memory.race = Race { round: round.saturating_add(1), due: None };

        let warning = match unfitness {
            Some(cause) => (round % ROUNDS_PER_EVENT == 1)
                .then(|| format!("node {} cannot take the claim: {cause}", node.name)),
            None => self.take(node).await,
        };
        let next = Requeue::After(self.memory.race.remaining(node, Instant::now()));
        Hold { waiting: Reason::NoNode, warning, next }
    }

    /// Provisioning starts when the watch shows the annotation. Returns a warning if it cannot be set.
    async fn take(&mut self, node: &NodeDeployment) -> Option<String> {
        // The version that the view has now, unless the checks took so long that the claim has moved on.
        let claim = self.cx.cache.borrow().claims.wanted(&self.uid)?.claim.clone();
        if claim.metadata.is_deleting() {
            return None;
        }
        match self
            .clients
            .api
            .edit(Kind::Claim, &claim.metadata, Edit::SetAnnotation(names::SELECTED_NODE, &node.name))
            .await
        {
            Ok(()) => self.memory.race = Race::default(),
            Err(error) if matches!(error.kind, ErrorKind::Conflict | ErrorKind::NotFound) => {}
            Err(error) => {
                return Some(format!(
                    "node check failed: selecting node {:?} for PVC failed: {error}",
                    node.name
                ));
            }
        }
        None
    }

    /// Why this node should leave the claim to another. A fault of the claim's own is no reason: it is reported once
    /// the claim is taken.
    async fn unfitness(&self, node: &NodeDeployment, claim: &Claim, class: &Rc<Class>) -> Option<String> {
        let segment = self.clients.capabilities.local_segment.clone().unwrap_or_default();
        let has_topology = self.clients.uses_topology();
        if has_topology && !topology::allows(&class.allowed_topologies, &segment) {
            return Some("it is outside the class's allowedTopologies".into());
        }
        if !self.clients.driver.is_up() {
            return Some("its driver is unavailable".into());
        }
        let content = self.content_of(claim).await.ok().filter(|content| *content != Content::Populator)?;
        if let Content::From(Source::Claim(key)) = &content {
            // Taking a clone whose source is yet to be placed would tie it to the wrong node.
            match self.read_original(claim, key).await {
                Ok((_, _, Some(volume))) if self.clients.ownership.reaches(&volume) != Ok(false) => {}
                Ok(_) => return Some(format!("it cannot reach the volume of the source {key}")),
                Err(hold) => return hold.warning,
            }
        }
        let mut assigned = claim.clone();
        assigned.metadata.annotations.insert(names::SELECTED_NODE.into(), node.name.clone());
        let prepared = self.prepare(&assigned, class, content, Purpose::Trial).await.ok()?;
        let request = prepared.intent.request(&prepared.parameters);
        self.lack_of_room(request, prepared.intent.bytes, has_topology.then_some(segment)).await
    }

    async fn lack_of_room(
        &self,
        request: csi::CreateVolumeRequest,
        bytes: i64,
        segment: Option<Map>,
    ) -> Option<String> {
        let session = self.clients.driver.connection().ok().filter(|_| bytes > 0)?;
        let question = csi::GetCapacityRequest {
            volume_capabilities: request.volume_capabilities,
            parameters: request.parameters,
            accessible_topology: segment.map(|segments| csi::Topology { segments }),
        };
        let available = session.capacity(question).await.ok()?.available_capacity;
        (available < bytes)
            .then(|| format!("it has too little free capacity for {}", quantity::format(bytes)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_the_longest_with_the_base_as_jitter() {
        let [base_delay, max_delay] = [20, 60].map(Duration::from_secs);
        let node = NodeDeployment { name: "n".into(), immediate_binding: true, base_delay, max_delay };
        let range = |round| [0.999_999, 0.0].map(|chance| wait_before(round, &node, chance).as_secs());
        assert_eq!([0, 1, 2, u32::MAX].map(range), [[0, 20], [20, 40], [40, 60], [40, 60]]);
    }
}
