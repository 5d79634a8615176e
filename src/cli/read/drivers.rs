//! Which drivers the cluster knows of, and on which nodes.

use std::collections::BTreeSet;

use k8s_openapi::api::storage::v1::CSIDriver;

use super::Reader;
use crate::cluster::{ApiResult, Scope};
use crate::controller::cache::Nodes;
use crate::model::{CsiNode, Node};
use crate::plan::in_tree::Plugin;

/// A slip of the fingers, or two.
const MOST_SLIPS: usize = 2;

pub struct Drivers {
    /// The names of the CSIDriver objects.
    pub declared: ApiResult<Vec<String>>,
    pub csi_nodes: ApiResult<Vec<CsiNode>>,
    pub nodes: ApiResult<Vec<Node>>,
}

impl Drivers {
    pub async fn read(reader: &Reader) -> Self {
        let all = Scope::default();
        let (declared, csi_nodes, nodes) = tokio::join!(
            reader.objects::<CSIDriver>("", ""),
            reader.list(&all, |_| true),
            reader.list(&all, |_| true)
        );
        let declared = declared.map(|all| all.into_iter().filter_map(|each| each.metadata.name).collect());
        Self { declared, csi_nodes, nodes }
    }

    pub fn names(&self) -> BTreeSet<&str> {
        let registered = self.csi_nodes.iter().flatten().flat_map(|node| &node.spec.drivers);
        let names = self.declared.iter().flatten().chain(registered.map(|driver| &driver.name));
        names.map(String::as_str).collect()
    }

    /// The nodes as the sidecar of this driver sees them.
    pub fn nodes_of(&self, driver: &str) -> ApiResult<Nodes> {
        let mut cache = Nodes::default();
        for node in self.csi_nodes.as_ref().map_err(Clone::clone)? {
            cache.set_registration(&node.metadata.name, Some(node.topology_keys(driver)));
        }
        cache.keep_new_keys();
        for node in self.nodes.as_ref().map_err(Clone::clone)? {
            cache.set_node(&node.metadata.name, Some(node.metadata.labels.clone()));
        }
        Ok(cache)
    }
}

/// The CSI driver that does a provisioner's work: itself, unless it is an in-tree plugin.
pub fn driver_for(provisioner: &str) -> &str {
    Plugin::for_in_tree_name(provisioner).map_or(provisioner, |plugin| plugin.driver())
}

/// The closest of the names that `typed` could be a misspelling of.
pub fn meant_by<'a>(typed: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let slips = |name: &str| strsim::osa_distance(&typed.to_lowercase(), &name.to_lowercase());
    let near = names.into_iter().filter(|name| *name != typed && slips(name) <= MOST_SLIPS);
    near.min_by_key(|name| slips(name))
}
