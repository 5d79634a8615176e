//! Gathers all that a request needs.

use std::rc::Rc;

use super::{Attempt, Hold};
use crate::cluster::ErrorKind;
use crate::controller::context::Trigger;
use crate::model::Reason;
use crate::model::{AttributesClass, Claim, Class, Key, Map, Secret};
use crate::plan::intent::{Intent, Parameters};
use crate::plan::source::Content;
use crate::plan::topology::{self, Nodes, TopologyInputs, TopologyRequirement};
use crate::plan::{parameters, secrets};
use crate::runtime::digest;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Send,
    /// To see what the request would be. Nothing is written.
    Trial,
}

pub struct Prepared {
    pub intent: Intent,
    pub parameters: Parameters,
    pub secret: Secret,
    /// What the claim's owner should know, though it stops nothing.
    pub cautions: Vec<String>,
}

impl Attempt<'_> {
    pub(super) async fn prepare(
        &self,
        claim: &Claim,
        class: &Rc<Class>,
        content: Content,
        purpose: Purpose,
    ) -> Result<Prepared, Hold> {
        let class = self.clients.ownership.translate(class).map_err(Hold::invalid)?;
        if class.parameters.values().any(|value| value.contains("${pvc.annotations")) {
            self.wake_on(Trigger::Annotations(digest(&self.uid)));
        }
        let mut intent = Intent::draft(&self.clients.config, &self.clients.capabilities, claim, &class)
            .map_err(Hold::invalid)?;
        if let Content::From(source) = content {
            let (content, checked) = self.read_source(claim, source).await?;
            if purpose == Purpose::Send {
                self.protect_source(&content.source, checked).await?;
            }
            intent.content = Some(content);
        }
        if intent.topology {
            intent.placement = self.place(&intent, &class)?;
        }
        intent.secrets =
            secrets::resolve(&class.parameters, &intent.volume, &claim.metadata).map_err(Hold::invalid)?;
        let (secret, parameters) = self.read_class_parts(&intent, &class).await?;
        intent.digest = intent.request_digest(&parameters);
        let cautions = self.cautions(claim, &class, &intent);
        Ok(Prepared { intent, parameters, secret, cautions })
    }

    fn place(&self, intent: &Intent, class: &Class) -> Result<Option<TopologyRequirement>, Hold> {
        let config = &self.clients.config;
        let wish = TopologyInputs {
            claim_name: &intent.claim.name,
            node: intent.node.as_deref(),
            allowed: &class.allowed_topologies,
            strict: config.strict_topology,
            immediate: config.immediate_topology,
        };
        let placed = match config.node {
            Some(_) => topology::place_locally(
                &wish,
                self.clients.capabilities.local_segment.as_ref().unwrap_or(&Map::new()),
            ),
            None => {
                // A list may have begun while the source was read.
                self.require(&self.cx.watchers.nodes)?;
                topology::place(&wish, &self.cx.cache.borrow().nodes)
            }
        };
        placed.map_err(|cause| {
            if intent.node.is_none() {
                self.wake_on(Trigger::AnyNode);
            }
            Hold::failed(Reason::Topology, cause.to_string())
        })
    }

    /// The parts of a request that no intent stores.
    pub(super) async fn read_class_parts(
        &self,
        intent: &Intent,
        class: &Class,
    ) -> Result<(Secret, Parameters), Hold> {
        let secret = self.read_secret(intent).await.map_err(|mut hold| {
            if let Some((warning, key)) =
                hold.warning.as_mut().zip(secrets::provisioner_parameter(&class.parameters))
            {
                *warning +=
                    &format!(" (named by the parameter {key} of storageclass {})", class.metadata.name);
            }
            hold
        })?;
        let fixed = parameters::for_driver(&class.parameters).map_err(Hold::invalid)?;
        let mutable = match &intent.attributes_class {
            Some(name) => self.read_attributes(name).await?,
            None => Map::new(),
        };
        Ok((secret, Parameters { fixed, mutable }))
    }

    pub(super) async fn read_secret(&self, intent: &Intent) -> Result<Secret, Hold> {
        let Some(reference) = &intent.secrets.provisioner else { return Ok(Secret::default()) };
        self.clients.api.secret(reference).await.map_err(|error| {
            let waiting = if error.kind == ErrorKind::Unavailable { Reason::Api } else { Reason::Secret };
            Hold::polled(waiting, error.message)
        })
    }

    async fn read_attributes(&self, name: &str) -> Result<Map, Hold> {
        let driver = &self.clients.capabilities.name;
        match self.clients.api.get::<AttributesClass>(&Key::global(name)).await {
            Ok(Some(class)) if class.driver_name == *driver => Ok(class.parameters),
            Ok(Some(class)) => {
                let theirs = class.driver_name;
                let warning = format!(
                    "VolumeAttributesClass {name} has driver {theirs}, which does not match driver name {driver}"
                );
                Err(Hold::polled(Reason::Invalid, warning))
            }
            Ok(None) => Err(Hold::polled(
                Reason::Class,
                format!("volumeattributesclasses.storage.k8s.io {name:?} not found"),
            )),
            Err(error) => {
                Err(Hold::api(format_args!("cannot read the VolumeAttributesClass {name}"), &error))
            }
        }
    }

    fn cautions(&self, claim: &Claim, class: &Class, intent: &Intent) -> Vec<String> {
        let ignored = claim.attributes_class().filter(|_| intent.attributes_class.is_none()).map(|name| {
            format!("the VolumeAttributesClass {name} is ignored, since that feature gate is off in the provisioner")
        });
        let cache = self.cx.cache.borrow();
        let keys = cache.nodes.usual_keys().filter(|_| intent.topology && intent.node.is_none());
        let unusable = keys.and_then(|keys| topology::unusable_keys(&class.allowed_topologies, keys));
        ignored.into_iter().chain(unusable).collect()
    }
}
