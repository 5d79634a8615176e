//! The driver's name, where its socket cannot tell it.

use std::collections::BTreeSet;

use k8s_openapi::jiff::Timestamp;

use crate::cli::diagnose::traces::Traces;
use crate::cluster::election::holder;
use crate::cluster::status::Status;
use crate::model::Lease;

/// The one driver that has worked from this host, else that the pod mentions, else that has Leases here.
pub fn driver(
    known: BTreeSet<&str>,
    leases: &[Lease],
    now: Timestamp,
    host: &str,
    pod_text: &str,
) -> Option<String> {
    let statuses: Vec<Status> = leases.iter().filter_map(Status::read).collect();
    let mut names = known;
    names.extend(statuses.iter().map(|status| status.owner.driver.as_str()));
    let traces = |name: &str| Traces::find(leases, now, name, None);
    let clues: [&dyn Fn(&str) -> bool; 3] = [
        &|name| {
            statuses.iter().any(|each| each.owner.driver == name && each.host.starts_with(host))
                || traces(name).election.is_some_and(|lease| holder(&lease).starts_with(host))
        },
        &|name| name.contains('.') && pod_text.contains(name),
        &|name| traces(name).exist(),
    ];
    clues.into_iter().find_map(|fits| match names.iter().filter(|name| fits(name)).collect::<Vec<_>>()[..] {
        [only] => Some((*only).to_owned()),
        _ => None,
    })
}
