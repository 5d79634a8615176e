//! The reckoning: compares the driver's disks with the cluster and the ledger.

use std::collections::BTreeSet;
use std::fs;

use testkit::kind::CLAIM;
use testkit::{Json, Value, World};

use crate::Site;
use crate::ledger::Ledger;

/// Growth that still counts as flat: allocators round, and a backlog leaves a high-water mark.
const HEAP_ALLOWANCE_MIB: f64 = 1.0;

/// Disks by id; claims and PVs by name.
pub struct Audit {
    leaked: Vec<String>,
    warned: Vec<String>,
    destroyed: Vec<String>,
    stuck_claims: Vec<String>,
    stuck_pvs: Vec<String>,
}

impl Audit {
    pub fn of(world: &World, ledger: &Ledger) -> Self {
        // Disks first: one made during the audit is then not mistaken for a leak.
        let (disks, pvs, claims) = (world.driver.disks(), world.pvs(), world.list(CLAIM));
        let existing: BTreeSet<String> = world.driver.disks().into_iter().map(|disk| disk.id).collect();
        let handle = |pv: &Value| pv["spec"]["csi"]["volumeHandle"].text().to_owned();
        let kept = ledger.entries().kept.clone();

        let accounted: BTreeSet<String> = pvs.iter().map(handle).chain(kept.clone()).collect();
        let strays: Vec<_> = disks.into_iter().filter(|disk| !accounted.contains(&disk.id)).collect();
        let warnings = if strays.is_empty() { Vec::new() } else { orphan_warnings(world) };
        let (warned, leaked): (Vec<_>, Vec<_>) =
            strays.into_iter().partition(|disk| warnings.iter().any(|text| text.contains(&disk.name)));

        let needed =
            pvs.iter().filter(|pv| pv.phase() == "Bound" && is_claimed(pv, &claims)).map(handle).chain(kept);
        let mut destroyed = ledger.entries().destroyed.clone();
        destroyed
            .extend(needed.filter(|id| !existing.contains(id)).map(|id| id.rsplit('/').take(1).collect()));

        let going = |object: &Value| object["metadata"]["deletionTimestamp"].is_string();
        let at_rest =
            |pv: &Value| is_claimed(pv, &claims) || pv["spec"]["persistentVolumeReclaimPolicy"] == "Retain";
        Self {
            leaked: leaked.into_iter().map(|disk| disk.id).collect(),
            warned: warned.into_iter().map(|disk| disk.id).collect(),
            destroyed: destroyed.into_iter().collect(),
            stuck_claims: names(&claims, |claim| going(claim) || claim.phase() != "Bound"),
            stuck_pvs: names(&pvs, |pv| going(pv) || !at_rest(pv)),
        }
    }

    /// Whether nothing is left that more time could mend.
    pub fn is_settled(&self) -> bool {
        self.leaked.is_empty() && self.stuck_claims.is_empty() && self.stuck_pvs.is_empty()
    }
}

fn is_claimed(pv: &Value, claims: &[Value]) -> bool {
    claims.iter().any(|claim| pv["spec"]["claimRef"]["uid"] == claim.uid())
}

fn names(objects: &[Value], wanted: impl Fn(&Value) -> bool) -> Vec<String> {
    objects.iter().filter(|object| wanted(object)).map(|object| object.name().to_owned()).collect()
}

/// Events and log lines that give a volume up. An ordinary failure that names the volume is no excuse for a leak.
fn orphan_warnings(world: &World) -> Vec<String> {
    let events = world.events().into_iter().filter(|event| event["type"] == "Warning");
    let files = fs::read_dir(&world.folder).expect("the world's folder").flatten().map(|entry| entry.path());
    let logs =
        files.filter(|path| path.extension().is_some_and(|end| end == "log")).flat_map(fs::read_to_string);
    let lines = logs.flat_map(|log| log.lines().map(str::to_owned).collect::<Vec<_>>());
    let texts = events.map(|event| event["message"].text().to_owned()).chain(lines);
    texts.filter(|text| text.contains("may be orphaned")).collect()
}

/// The heap of the sidecar that is never killed, at even intervals.
#[derive(Default)]
pub struct Memory {
    pub samples: Vec<f64>,
}

impl Memory {
    /// The medians of the second and the last quarter. The first is left for warming up.
    fn early_and_late(&self) -> Option<(f64, f64)> {
        let median = |samples: &[f64]| {
            let mut sorted = samples.to_vec();
            sorted.sort_by(f64::total_cmp);
            sorted.get(sorted.len() / 2).copied()
        };
        let quarter = self.samples.len() / 4;
        Some((median(&self.samples[quarter..2 * quarter])?, median(&self.samples[3 * quarter..])?))
    }
}

/// Prints the figures, and returns whether every promise was kept.
pub fn report(sites: &[Site; 2], audits: &[Audit; 2], memory: &Memory) -> bool {
    let total = |count: fn(&Site) -> u64| sites.iter().map(count).sum::<u64>();
    let row = |label: &str, value: &dyn std::fmt::Display| println!("{label:<28}{value}");
    let list = |label: &str, pick: fn(&Audit) -> &Vec<String>| {
        let found: Vec<&String> = audits.iter().flat_map(pick).collect();
        row(label, &found.len());
        found.iter().take(5).for_each(|name| println!("    {name}"));
        found.is_empty()
    };

    println!();
    row("kills", &total(|site| site.replicas.kills.into()));
    row("  of the leader", &total(|site| site.replicas.leader_kills.into()));
    for name in sites.iter().flat_map(|site| site.outages.counts.keys()).collect::<BTreeSet<_>>() {
        row(name, &sites.iter().filter_map(|site| site.outages.counts.get(name)).sum::<u32>());
    }
    row("claims made", &total(|site| site.tenant.claims_made));
    row("volumes made", &total(|site| site.world.driver.disks_made()));
    row("  kept by their owners", &total(|site| site.ledger.entries().kept.len() as u64));
    list("  named in a warning", |audit| &audit.warned);
    let clean = [
        list("  leaked", |audit| &audit.leaked),
        list("  destroyed", |audit| &audit.destroyed),
        list("stuck claims", |audit| &audit.stuck_claims),
        list("stuck PVs", |audit| &audit.stuck_pvs),
    ];
    let exits = total(|site| site.replicas.exits.into());
    row("exits by itself", &exits);
    let (early, late) = memory.early_and_late().unwrap_or((f64::NAN, f64::NAN));
    let flat = late <= early + HEAP_ALLOWANCE_MIB;
    let verdict = if flat { "flat" } else { "NOT flat" };
    row("heap, never killed", &format!("{early:.2} MiB early, {late:.2} MiB late: {verdict}"));
    !clean.contains(&false) && exits == 0 && flat
}
