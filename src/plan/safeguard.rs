//! The checks that stand between a fault and lost data.
//!
//! In the binary all are on, always. The simulation turns off one at a time, to prove that it would notice.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Safeguard {
    /// A restored page makes its intents suspect.
    PageIdentity,
    /// So do ten minutes without a sidecar.
    Tending,
    /// So does another holder of the election Lease.
    LeaseHandovers,
    /// A kept PV keeps our finalizer until its intent is closed.
    FinalizerHold,
    /// Nothing is saved or deleted for a volume that another PV stands for.
    OtherVolumes,
    /// A PV is read afresh before its volume is deleted.
    FreshRead,
    /// A claim that the view may show wrongly is read afresh before its first request.
    StaleClaims,
    /// A released PV leaves its volume alone while another PV needs it.
    SharedDisks,
}

impl Safeguard {
    #[cfg(not(test))]
    pub fn is_on(self) -> bool {
        true
    }

    #[cfg(test)]
    pub fn is_on(self) -> bool {
        DISABLED.get() != Some(self)
    }
}

#[cfg(test)]
thread_local! {
    pub static DISABLED: std::cell::Cell<Option<Safeguard>> = const { std::cell::Cell::new(None) };
}
