//! Why a claim has no PV yet, or why a PV that should go is still there.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    /// For a worker, or for the first attempt to end.
    Queued,
    /// The claim's PV is saved.
    Binding,
    /// For a pod, a populator or another provisioner.
    Elsewhere,
    Class,
    Invalid,
    Source,
    Topology,
    Secret,
    /// In node deployment, for some node to take the claim.
    NoNode,
    DriverDown,
    DriverError,
    Permissions,
    Api,
    Journal,
    Parked,
    Attached,
    /// The PV is being deleted, but no claim has released it.
    NotReleased,
}

/// An error of a decision, which says what its object now waits for.
pub trait HasReason: std::error::Error {
    fn reason(&self) -> Reason;
}

impl Reason {
    /// The `reason` label's values on the gauges of waiting claims.
    pub const CLAIM_LABELS: [&str; 13] = [
        "queued",
        "class",
        "invalid",
        "source",
        "topology",
        "secret",
        "no_node",
        "driver_down",
        "driver_error",
        "rights",
        "api",
        "journal",
        "parked",
    ];
    /// The same for blocked deletions. No intent holds a PV, but dashboards may select that series.
    pub const PV_LABELS: [&str; 8] =
        ["attached", "secret", "driver_down", "driver_error", "api", "intent", "invalid", "not_released"];

    /// `None` if the wait is not ours to end.
    pub fn label(self) -> Option<&'static str> {
        Some(match self {
            Self::Binding | Self::Elsewhere => return None,
            Self::Queued => "queued",
            Self::Class => "class",
            Self::Invalid => "invalid",
            Self::Source => "source",
            Self::Topology => "topology",
            Self::Secret => "secret",
            Self::NoNode => "no_node",
            Self::DriverDown => "driver_down",
            Self::DriverError => "driver_error",
            Self::Permissions => "rights",
            Self::Api => "api",
            Self::Journal => "journal",
            Self::Parked => "parked",
            Self::Attached => "attached",
            Self::NotReleased => "not_released",
        })
    }
}
