//! Late binding: the pod that a claim waits for, and the node that was chosen for it.

use super::request::depends_on;
use super::state::ClusterState;
use crate::cli::read::objects::Pod;
use crate::cli::read::sidecar::Settings;
use crate::cli::report::kubectl;
use crate::cli::report::kubectl::quoted;
use crate::cli::report::{Finding, Who};
use crate::model::{Claim, Key, names};
use crate::plan::topology::{self, Nodes, TopologyInputs};

pub fn pods_of<'a>(claim: &'a Claim, cluster: &'a ClusterState) -> impl Iterator<Item = &'a Pod> {
    let name = &claim.metadata.name;
    cluster.pods.iter().flatten().filter(move |pod| {
        let mut volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
        pod.metadata.namespace.as_ref() == Some(&claim.metadata.namespace)
            && volumes.any(|volume| match &volume.persistent_volume_claim {
                Some(source) => source.claim_name == *name,
                None => volume.ephemeral.is_some() && format!("{}-{}", name_of(pod), volume.name) == *name,
            })
    })
}

fn name_of(pod: &Pod) -> &str {
    pod.metadata.name.as_deref().unwrap_or_default()
}

fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref().filter(|node| !node.is_empty())
}

/// `None` unless the claim is waiting for the scheduler to choose a node.
pub fn awaited(claim: &Claim, cluster: &ClusterState) -> Option<Finding> {
    let binds_late = match cluster.class_of(claim) {
        Some(class) => class.waits_for_consumer(),
        None => cluster.events_on(claim).any(|event| event.reason.starts_with("WaitFor")),
    };
    if !binds_late || claim.selected_node().is_some() {
        return None;
    }
    if let Err(error) = &cluster.pods {
        return Some(
            Finding::unread("pod", "pods, and the claim waits for one to be scheduled", error).vital(),
        );
    }
    // One pod that goes through the scheduler is enough.
    let Some(pod) = pods_of(claim, cluster).min_by_key(|pod| node_of(pod).is_some()) else {
        return Some(Finding::ok(
            "pod",
            "WaitingForPod",
            "no pod uses the claim yet; its volume is made once one does",
        ));
    };
    Some(match node_of(pod) {
        Some(node) => bypassing(claim, name_of(pod), node),
        None => unscheduled(claim, pod),
    })
}

fn bypassing(claim: &Claim, pod: &str, node: &str) -> Finding {
    let message = format!(
        "the pod {pod} sets nodeName, so it bypasses the scheduler, which alone picks a claim's node"
    );
    let choice = quoted(&format!("{}={node}", names::SELECTED_NODE));
    Finding::fail("pod", "PodBypassesScheduler", message).fix(
        Who::Owner,
        "use a nodeSelector in place of nodeName. For this once, pick the node by hand:",
        format!("kubectl annotate {} \\\n  {choice}", kubectl::object("pvc", &claim.metadata.key())),
    )
}

fn unscheduled(claim: &Claim, pod: &Pod) -> Finding {
    let name = name_of(pod);
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let refusal = conditions.find(|each| each.type_ == "PodScheduled" && each.status == "False");
    let command = kubectl::describe("pod", &Key::new(&claim.metadata.namespace, name));
    match refusal.and_then(|refusal| refusal.message.as_ref().or(refusal.reason.as_ref())) {
        Some(cause) => {
            Finding::fail("pod", "PodUnschedulable", format!("the pod {name} cannot be scheduled: {cause}"))
                .fix(Who::Owner, "change the pod, or add a node that it fits.", command)
        }
        None => Finding::unknown(
            "pod",
            "PodNotScheduled",
            format!("no scheduler has looked at the pod {name} yet"),
        )
        .fix(Who::Owner, "if this lasts, check the pod's schedulerName.", command),
    }
}

/// `None` without a selected node, unless the volume can be placed nowhere.
pub fn node(claim: &Claim, driver: &str, cluster: &ClusterState) -> Option<Finding> {
    let nodes = cluster.nodes.get(driver)?;
    let Some(node) = claim.selected_node() else { return placement(claim, nodes.as_ref().ok()?, cluster) };
    let nodes = match nodes {
        Ok(nodes) => nodes,
        Err(error) => {
            return Some(Finding::unread("node", &format!("the node {node} and its CSINode"), error));
        }
    };
    if nodes.term(node, &[]).is_none() {
        let command = format!(
            "kubectl annotate {} \\\n  {}-",
            kubectl::object("pvc", &claim.metadata.key()),
            names::SELECTED_NODE
        );
        let finding =
            Finding::fail("node", "NodeNotFound", format!("the selected node {node} does not exist"));
        return Some(finding.fix(Who::Owner, "hand the claim back to the scheduler.", command));
    }
    let plugin_pods =
        format!("kubectl get pods -A --field-selector {}", quoted(&format!("spec.nodeName={node}")));
    let needs_registration = match cluster.settings_for(claim) {
        Some(settings) => settings.node.is_none() && settings.capabilities.uses_topology(&settings.config),
        None => nodes.usual_keys().is_some(),
    };
    if nodes.keys(node).is_none() {
        let (registered, all) = nodes.registered();
        let message =
            format!("{driver} is not registered on the node {node}, and is on {registered} of {all} nodes");
        // Without topology the volume is made all the same.
        let finding = if needs_registration { Finding::fail } else { Finding::warn };
        let advice = "check the driver's node plugin on that node.";
        return Some(finding("node", "DriverNotOnNode", message).fix(
            Who::Administrator,
            advice,
            plugin_pods,
        ));
    }
    let fine = || Finding::ok("node", "DriverOnNode", format!("the driver is registered on {node}"));
    Some(placement(claim, nodes, cluster).unwrap_or_else(fine))
}

/// `None` if topology is no obstacle.
fn placement(claim: &Claim, nodes: &dyn Nodes, cluster: &ClusterState) -> Option<Finding> {
    let (class, node) = (cluster.translated_class_of(claim).and_then(Result::ok), claim.selected_node());
    let allowed = class.as_ref().map_or(&[][..], |class| &class.allowed_topologies);
    let inputs = |strict, immediate| TopologyInputs {
        claim_name: &claim.metadata.name,
        node,
        allowed,
        strict,
        immediate,
    };
    let error = match cluster.settings_for(claim) {
        Some(Settings { config, capabilities, .. }) if !capabilities.uses_topology(&config) => return None,
        Some(Settings { config, capabilities, node }) => {
            let inputs = inputs(config.strict_topology, config.immediate_topology);
            match node {
                Some(_) => {
                    topology::place_locally(&inputs, &capabilities.local_segment.unwrap_or_default()).err()?
                }
                None => topology::place(&inputs, nodes).err()?,
            }
        }
        None => {
            // The keys in the CSINodes show that the driver has topology.
            nodes.usual_keys()?;
            match [true, false].map(|on| topology::place(&inputs(on, on), nodes).err()) {
                [Some(error), Some(_)] => error,
                [None, None] => return None,
                _ => {
                    let flag = if node.is_some() { "--strict-topology" } else { "--immediate-topology" };
                    return Some(depends_on("node", "whether the volume can be placed", flag));
                }
            }
        }
    };
    let name = node.map(|node| format!(" {}", quoted(node))).unwrap_or_default();
    Some(Finding::refused("node", &error).fix(
        Who::Administrator,
        "compare the node's labels with its CSINode and the class.",
        format!("kubectl get node,csinode{name} -o yaml"),
    ))
}
