//! Why a claim has no PV yet.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Waiting {
    /// For a worker, or for the first attempt to end.
    Queued,
    /// Its PV is saved.
    Binding,
    /// For a pod, a populator or another provisioner.
    Elsewhere,
    Class,
    Invalid,
    Source,
    Topology,
    Secret,
    /// In node deployment, for some node to take it.
    Race,
    Driver,
    DriverError,
    Rights,
    Api,
    Journal,
    Parked,
}

impl Waiting {
    /// The metrics' label values.
    pub const LABELS: [(Self, &str); 13] = [
        (Self::Queued, "queued"),
        (Self::Class, "class"),
        (Self::Invalid, "invalid"),
        (Self::Source, "source"),
        (Self::Topology, "topology"),
        (Self::Secret, "secret"),
        (Self::Race, "no_node"),
        (Self::Driver, "driver_down"),
        (Self::DriverError, "driver_error"),
        (Self::Rights, "rights"),
        (Self::Api, "api"),
        (Self::Journal, "journal"),
        (Self::Parked, "parked"),
    ];
}
