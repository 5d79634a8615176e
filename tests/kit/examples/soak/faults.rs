//! Everything that goes wrong around the sidecars: flaky driver calls all the time, and one outage after another.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use testkit::kind::{LEASE, PV};
use testkit::{Call, Code, Fault, World};

use crate::ledger::Ledger;
use crate::{after, is_due};

struct Outage {
    name: &'static str,
    begin: fn(&World),
}

const OUTAGES: &[Outage] = &[
    Outage { name: "driver restarts", begin: |world| world.driver.stop() },
    Outage { name: "API outages", begin: |world| world.relay().down() },
    Outage { name: "API silences", begin: |world| world.relay().silence() },
    Outage { name: "losses of the ClusterRole", begin: World::revoke_cluster_role },
    Outage { name: "losses of PV create", begin: |world| world.revoke(PV, "create") },
];
const LEASE_LOSS: Outage = Outage { name: "losses of Lease rights", begin: |world| world.revoke_all(LEASE) };

pub struct Outages {
    rng: Rng,
    kinds: Vec<&'static Outage>,
    ongoing: bool,
    next_change: Instant,
    pub counts: BTreeMap<&'static str, u32>,
}

impl Outages {
    pub fn new(world: &World, ledger: &Ledger, with_lease_loss: bool, mut rng: Rng) -> Self {
        world.relay();
        world.driver.configure(|settings| settings.record = false);
        for call in [Call::Create, Call::Delete] {
            let (ledger, mut rng) = (ledger.clone(), rng.fork());
            world.driver.script(call, move |subject| {
                let mut entries = ledger.entries();
                if call == Call::Delete {
                    entries.note_deletion(subject);
                }
                (!entries.calm).then(|| flakiness(&mut rng))
            });
        }
        let kinds = OUTAGES.iter().chain(with_lease_loss.then_some(&LEASE_LOSS)).collect();
        Self { next_change: after(&mut rng, 5, 15), rng, kinds, ongoing: false, counts: BTreeMap::new() }
    }

    pub fn tick(&mut self, world: &World) {
        if !is_due(self.next_change) {
            return;
        }
        if self.ongoing {
            mend(world);
            self.next_change = after(&mut self.rng, 10, 40);
        } else {
            let outage = self.kinds[self.rng.usize(..self.kinds.len())];
            (outage.begin)(world);
            *self.counts.entry(outage.name).or_default() += 1;
            let longest = if self.rng.u8(..8) == 0 { 45 } else { 12 };
            self.next_change = after(&mut self.rng, 1, longest);
        }
        self.ongoing = !self.ongoing;
    }

    pub fn stop(&mut self, world: &World, ledger: &Ledger) {
        ledger.entries().calm = true;
        mend(world);
    }
}

fn mend(world: &World) {
    world.driver.start();
    world.relay().up();
    world.restore_rights();
}

/// Never a final error: after one of those, CSI gives the sidecar no way to find a disk.
fn flakiness(rng: &mut Rng) -> Fault {
    match rng.u8(..20) {
        0 => Fault::MakeThenHang,
        1 => Fault::MakeThenFail(Code::Unavailable),
        2 => Fault::Fail(Code::DeadlineExceeded),
        3 => Fault::Slow(Duration::from_millis(rng.u64(4000..8000))),
        _ => Fault::Slow(Duration::from_millis(rng.u64(..2000))),
    }
}
