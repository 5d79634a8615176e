//! Whether a claim needs a volume from us now.

use std::rc::Rc;
use std::time::Duration;

use super::prepare::{Prepared, Purpose};
use super::{Attempt, Hold, Stage};
use crate::model::Reason;
use crate::model::{Claim, Class};
use crate::plan::ownership::assigned_node;
use crate::plan::source::Content;
use crate::runtime::Requeue;

/// A class made together with its claim may reach us a moment later.
const CLASS_GRACE: Duration = Duration::from_secs(5);

/// What is to be done for a claim whose turn has come.
pub enum Plan {
    Populator,
    Reschedule { node: String, cause: String },
    Request(Box<Prepared>),
}

impl Attempt<'_> {
    pub(super) async fn examine(&mut self) -> Result<Stage, Hold> {
        if let Some((ticket, intent)) = self.cx.journal.open_for(&self.uid) {
            return Ok(Stage::Recover(ticket, intent));
        }
        let Some(claim) = self.claim.clone() else {
            self.require(&self.cx.watchers.claims)?;
            return Err(Hold::NOT_OURS);
        };
        // From here on the claim counts as started, and keeps its source.
        self.cx.cache.borrow_mut().claims.set_waiting(&self.uid, Reason::Queued);
        let class = self.class_of(&claim)?;
        if let Some(node) = self.clients.config.node.as_ref().filter(|_| assigned_node(&claim).is_none()) {
            return Err(self.race(node, &claim, &class).await);
        }
        self.require_turn(&claim, &class).await?;
        self.require_means()?;

        let message =
            format!("External provisioner is provisioning volume for claim \"{}\"", claim.metadata.key());
        self.tell("Provisioning", message);
        match self.plan(&claim, &class, Purpose::Send).await? {
            Plan::Populator => {
                self.tell_of_populator();
                Err(Hold::NOT_OURS)
            }
            Plan::Reschedule { node, cause } => Ok(Stage::Reschedule(node, cause)),
            Plan::Request(prepared) => {
                prepared.cautions.iter().for_each(|caution| self.caution(caution.clone()));
                self.open(*prepared).await
            }
        }
    }

    pub(super) async fn plan(
        &self,
        claim: &Claim,
        class: &Rc<Class>,
        purpose: Purpose,
    ) -> Result<Plan, Hold> {
        let content = self.content_of(claim).await?;
        if content == Content::Populator {
            return Ok(Plan::Populator);
        }
        if let Some((node, cause)) = self.check_selected_node(claim).await? {
            return Ok(Plan::Reschedule { node, cause });
        }
        Ok(Plan::Request(Box::new(self.prepare(claim, class, content, purpose).await?)))
    }

    pub(super) fn class_of(&self, claim: &Claim) -> Result<Rc<Class>, Hold> {
        let name = claim.class_name();
        match self.find_class(name)? {
            Some(class) if self.clients.ownership.answers_to(&class.provisioner) => Ok(class),
            Some(class) => {
                tracing::debug!(
                    class = name,
                    class.provisioner,
                    "The claim's class is another provisioner's"
                );
                Err(Hold::NOT_BY_THIS_CLASS)
            }
            // Every node's instance sees an unassigned claim, and one warning from each would be a flood.
            None if self.clients.config.node.is_some() && assigned_node(claim).is_none() => {
                Err(Hold::quiet(Reason::Class, Requeue::IDLE))
            }
            None if self.waited() < CLASS_GRACE => {
                Err(Hold::quiet(Reason::Class, Requeue::After(CLASS_GRACE)))
            }
            None => {
                let warning =
                    format!("storageclass {name:?} not found; the claim goes on once it is created again");
                Err(Hold::failed(Reason::Class, warning).then(Requeue::IDLE))
            }
        }
    }

    /// The claim is ready for a volume and has none, and the view knows enough to place one.
    pub(super) async fn require_turn(&mut self, claim: &Claim, class: &Class) -> Result<(), Hold> {
        if class.waits_for_consumer() && assigned_node(claim).is_none() {
            return Err(Hold::NOT_BY_THIS_CLASS);
        }
        let (config, watchers) = (&self.clients.config, &self.cx.watchers);
        if self.clients.places_by_nodes() {
            self.require(&watchers.registrations)?;
            self.require(&watchers.nodes)?;
        }
        let name = config.naming.volume(&self.uid);
        // One at a time, since the list may end any moment and make the other requests needless.
        let _turn = if watchers.volumes.is_listed() { None } else { Some(self.turns.lookup.lock().await) };
        let is_in_view = self.cx.cache.borrow().volumes.has_name(&name);
        if is_in_view || !watchers.volumes.is_listed() {
            self.require_no_volume(&name).await?;
        }
        // The PV has been and gone, so the claim may have too.
        if is_in_view {
            self.cx.raise_doubt();
        }
        Ok(())
    }
}
