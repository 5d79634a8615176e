//! What an operator will notice once this program takes the Go sidecar's place in a workload.

use super::workload::Workload;
use crate::cluster::lease_names::Owner;
use crate::config::{Config, JournalMode, RateLimit};

pub fn list(config: &Config, workload: &Workload, owner: Option<&Owner>) -> Vec<String> {
    let mut changes = Vec::new();
    let is_rate_set = workload.has_flag("--kube-api-qps") && workload.has_flag("--kube-api-burst");
    if let RateLimit::Bucket { per_second, burst } = config.api_rate
        && !is_rate_set
        && config.node.is_none()
    {
        changes.push(format!(
            "API rate: up to {per_second} requests a second, in bursts of {burst}. The Go sidecar's defaults for \
             --kube-api-qps and --kube-api-burst are 5 and 10."
        ));
    }
    let name = |name: fn(&Owner) -> String| {
        owner
            .filter(|owner| owner.node.is_none())
            .map(|owner| format!(", {}", name(owner)))
            .unwrap_or_default()
    };
    let each = if config.node.is_some() { " for each node" } else { "" };
    let place = format!("in {}{each}", config.lease_namespace);
    changes.push(format!("A new Lease {place} holds the sidecar's status{}.", name(Owner::status)));
    if config.journal != JournalMode::Off {
        changes.push(format!("New Leases {place} hold the journal{} and up.", name(|owner| owner.page(0))));
    }
    let lines = changes.into_iter().map(|change| format!("  {change}"));
    ["What differs from the Go sidecar:".to_owned()].into_iter().chain(lines).collect()
}
