//! Where a volume may be made, and where it should be: the accessibility requirements of CreateVolume.

mod allowed;
mod spread;
mod term;

pub use self::allowed::{allows, unusable_keys};
use self::term::covers;
pub use self::term::{Segment, Segments, describe, sorted, term_of};
use crate::model::csi;
use crate::model::syntax::is_label_key;
use crate::model::{AllowedTerm, Map};

#[derive(Clone, Debug, PartialEq)]
pub struct TopologyRequirement {
    pub requisite: Segments,
    /// The preferred terms are the requisite ones, rotated to start here.
    pub first: usize,
}

/// What is known of the cluster's Nodes and CSINodes.
pub trait Nodes {
    /// The driver's topology keys on this node. `None` without a CSINode that lists the driver.
    fn keys(&self, node: &str) -> Option<&[String]>;

    /// The node's labels for these keys. `None` if the Node is missing or lacks one.
    fn term(&self, node: &str, keys: &[String]) -> Option<Segment>;

    /// The keys to use when no node is selected: the same pick for every claim.
    fn usual_keys(&self) -> Option<&[String]>;

    /// The terms of all Nodes that have these keys, as `sorted` gives them.
    fn cluster(&self, keys: &[String]) -> Segments;

    /// On how many nodes the driver is registered, and how many there are.
    fn registered(&self) -> (usize, usize);
}

pub struct TopologyInputs<'a> {
    pub claim_name: &'a str,
    /// The selected node.
    pub node: Option<&'a str>,
    pub allowed: &'a [AllowedTerm],
    /// `--strict-topology`.
    pub strict: bool,
    /// `--immediate-topology`.
    pub immediate: bool,
}

impl TopologyRequirement {
    pub fn to_csi(&self) -> csi::TopologyRequirement {
        let topology = |term: &Segment| csi::Topology { segments: term.iter().cloned().collect() };
        let requisite: Vec<_> = self.requisite.iter().map(topology).collect();
        let mut preferred = requisite.clone();
        preferred.rotate_left(self.first.min(requisite.len()));
        csi::TopologyRequirement { requisite, preferred }
    }

    pub fn preferred(&self) -> Option<&Segment> {
        self.requisite.get(self.first)
    }
}

/// `None` leaves the place to the driver.
pub fn place(wish: &TopologyInputs, nodes: &dyn Nodes) -> Result<Option<TopologyRequirement>, String> {
    match wish.node {
        Some(node) => place_by_node(wish, node, nodes),
        None => place_anywhere(wish, nodes),
    }
    .map_err(with_prefix)
}

/// In node deployment, where the only segment known is the driver's own.
pub fn place_locally(wish: &TopologyInputs, segment: &Map) -> Result<Option<TopologyRequirement>, String> {
    let node = wish.node.unwrap_or_default();
    if segment.is_empty() {
        return Err(with_prefix(format!(
            "no topology key found for node {node}: the driver has VOLUME_ACCESSIBILITY_CONSTRAINTS, but its \
             NodeGetInfo reply has no topology; check the driver's configuration"
        )));
    }
    place_around(wish, node, term_of(segment), |own| [own.clone()].into()).map_err(with_prefix)
}

fn with_prefix(cause: String) -> String {
    format!("error generating accessibility requirements: {cause}")
}

fn place_by_node(
    wish: &TopologyInputs,
    node: &str,
    nodes: &dyn Nodes,
) -> Result<Option<TopologyRequirement>, String> {
    let no_keys =
        |cause| format!("no topology key found for node {node}: {cause}; check the node plugin there");
    let keys = match nodes.keys(node) {
        None => {
            return Err(no_keys(format!(
                "the driver is not registered on that node, and {}",
                presence(nodes)
            )));
        }
        Some([]) => return Err(no_keys("the driver registered on that node without topology keys".into())),
        Some(keys) => keys,
    };
    let own = nodes.term(node, keys).ok_or_else(|| {
        format!(
            "topology labels from selected node {node} does not match topology keys from CSINode {keys:?}: the Node \
             needs a label for each; restart the node plugin there to have them set again"
        )
    })?;
    place_around(wish, node, own, |_| nodes.cluster(keys))
}

/// Prefers the selected node's `own` term. `unrestricted` gives the terms for a class that allows any.
fn place_around(
    wish: &TopologyInputs,
    node: &str,
    own: Segment,
    unrestricted: impl FnOnce(&Segment) -> Segments,
) -> Result<Option<TopologyRequirement>, String> {
    let refusal = |place: &str| {
        let keys: Vec<_> = own.iter().map(|(key, _)| key.clone()).collect();
        let advice = unusable_keys(wish.allowed, &keys)
            .unwrap_or_else(|| "run the pod on a node that the class allows, or use another class".into());
        format!("topology {} from selected node {node:?} is not in {place}: {advice}", describe(&own))
    };
    if wish.strict {
        if !allows(wish.allowed, &own.iter().cloned().collect()) {
            return Err(refusal("allowed topologies"));
        }
        return Ok(Some(TopologyRequirement { requisite: [own].into(), first: 0 }));
    }
    let requisite = if wish.allowed.is_empty() { unrestricted(&own) } else { allowed::expand(wish.allowed)? };
    if requisite.is_empty() && !wish.allowed.is_empty() {
        return Ok(None);
    }
    let first = requisite.iter().position(|term| covers(term, &own)).ok_or_else(|| refusal("requisite"))?;
    Ok(Some(TopologyRequirement { requisite, first }))
}

fn place_anywhere(wish: &TopologyInputs, nodes: &dyn Nodes) -> Result<Option<TopologyRequirement>, String> {
    let requisite = match wish.allowed {
        [] if wish.immediate => whole_cluster(nodes)?,
        allowed => allowed::expand(allowed)?,
    };
    let first = spread::first_choice(wish.claim_name, requisite.len());
    Ok((!requisite.is_empty()).then_some(TopologyRequirement { requisite, first }))
}

fn whole_cluster(nodes: &dyn Nodes) -> Result<Segments, String> {
    let keys = nodes.usual_keys().filter(|keys| !keys.is_empty()).ok_or_else(|| {
        format!(
            "no available topology found: no CSINode lists topology keys for the driver, which {}; check the node \
             plugin",
            presence(nodes)
        )
    })?;
    if let Some(key) = keys.iter().find(|key| !is_label_key(key)) {
        return Err(format!(
            "error parsing topology keys selector: the driver's key {key:?} is not a valid label key"
        ));
    }
    let terms = nodes.cluster(keys);
    if terms.is_empty() {
        return Err(format!(
            "topologyKeys {keys:?} were not found on any nodes: restart the node plugin to have the labels set again"
        ));
    }
    Ok(terms)
}

fn presence(nodes: &dyn Nodes) -> String {
    let (registered, all) = nodes.registered();
    format!("is on {registered} of {all} nodes")
}
