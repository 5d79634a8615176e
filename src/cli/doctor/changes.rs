//! What an operator will notice once this program takes the Go sidecar's place in a workload.

use serde_json::json;

use super::workload::Workload;
use crate::cli::report::Report;
use crate::cluster::lease_names::LeaseScope;
use crate::model::config::{Config, JournalMode, RateLimit};

pub fn add_to(report: &mut Report, config: &Config, workload: &Workload, owner: Option<&LeaseScope>) {
    let mut changes = Vec::new();
    let is_rate_set = workload.has_flag("--kube-api-qps") && workload.has_flag("--kube-api-burst");
    if let RateLimit::Bucket { per_second, burst } = config.api_rate
        && !is_rate_set
        && config.node.is_none()
    {
        let message = format!(
            "API rate: up to {per_second} requests a second, in bursts of {burst}. The Go sidecar's defaults for \
             --kube-api-qps and --kube-api-burst are 5 and 10."
        );
        changes.push(("ApiRateRaised", message));
    }
    let place = |name: fn(&LeaseScope) -> String| match owner {
        _ if config.node.is_some() => format!("in {}, for each node", config.lease_namespace),
        Some(owner) => format!("{}/{}", config.lease_namespace, name(owner)),
        None => format!("in {}", config.lease_namespace),
    };
    changes.push(("StatusLeaseAdded", format!("A new Lease for its status: {}", place(LeaseScope::status))));
    if config.journal != JournalMode::Off {
        let message = format!("New Leases for the journal, the first {}", place(|owner| owner.page(0)));
        changes.push(("JournalLeasesAdded", message));
    }
    report.listing.push("What differs from the Go sidecar:".into());
    report.listing.extend(changes.iter().map(|(_, message)| format!("  {message}")));
    report.items =
        Some(changes.iter().map(|(reason, message)| json!({"reason": reason, "message": message})).collect());
}
