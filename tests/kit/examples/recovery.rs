//! Measures the recovery of many intents whose claims were deleted while the sidecar was down.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use testkit::kind::{CLAIM, PV};
use testkit::{
    Call, Cluster, ClusterOptions, Code, Fault, World, in_parallel, keep_logs, seconds, wait_up_to,
};

const MOST_REPLAYS: usize = 10;
const MOST_MIB: f64 = 32.0;
/// A sidecar watches claims and PVs in any case.
const RUNNING_WATCHES: usize = 2;

/// Kills the sidecar with many requests open, deletes their claims, and measures the next sidecar
#[derive(Parser)]
#[command(bin_name = "hack/recovery.sh")]
struct Options {
    /// How many intents are abandoned
    #[arg(long, default_value_t = 1000)]
    intents: usize,
}

fn main() -> ExitCode {
    let Options { intents } = Options::parse();
    let binary =
        PathBuf::from(std::env::var_os("CSI_PROVISIONER").expect("CSI_PROVISIONER to name the sidecar"));
    let cluster =
        Cluster::start(ClusterOptions { audit: true, crds: Vec::new(), ..ClusterOptions::default() });
    let world = World::named("recovery", cluster, binary);
    let row = |label: &str, value: String| println!("{label:<36}{value}");

    let began = Instant::now();
    abandon(&world, intents);
    row("abandoned intents", format!("{intents}, in {:.1?}", began.elapsed()));

    let (began, earlier_watches) = (Instant::now(), watches(&world));
    let sidecar = world.start(&[]);
    let mut kept = 0;
    wait_up_to(seconds(600), "every disk to be deleted or kept", || {
        let stayed = sidecar.metric("csi_provisioner_recovered_as_retain_total", &[]).unwrap_or(0.0) as usize;
        if world.driver.disk_count() > stayed {
            return false;
        }
        let pvs = world.pvs();
        kept = pvs.iter().filter(|pv| pv["metadata"]["labels"]["csi-provisioner/kept"].is_string()).count();
        pvs.len() == kept && sidecar.metric("csi_provisioner_intents", &[]) == Some(0.0)
    });
    let (took, peak_mib) = (began.elapsed(), sidecar.peak_mib());
    let replays = (watches(&world) - earlier_watches).saturating_sub(RUNNING_WATCHES);
    let deleted = world.driver.disks_made() as usize - world.driver.disk_count();
    let reported = sidecar.metric("csi_provisioner_replayed_watches_total", &[]).unwrap_or(f64::NAN);

    row("recovered in", format!("{took:.1?}"));
    row("deleted", deleted.to_string());
    row("kept", kept.to_string());
    row(
        "replayed watches, in the audit log",
        format!("{replays} (at most {MOST_REPLAYS}; its metric says {reported})"),
    );
    row("peak memory, MiB", format!("{peak_mib:.1} (under {MOST_MIB})"));
    if deleted == intents && kept == 0 && replays <= MOST_REPLAYS && peak_mib < MOST_MIB {
        println!("PASS");
        return ExitCode::SUCCESS;
    }
    println!("FAIL; the logs are in {}", keep_logs().display());
    ExitCode::FAILURE
}

/// Leaves so many disks that only the journal knows of, and no sidecar.
fn abandon(world: &World, count: usize) {
    world.class().create();
    world.driver.configure(|settings| settings.record = false);
    world.driver.inject(Call::Create, Fault::MakeThenFail(Code::Unavailable));
    let sidecar = world.start(&["--journal=required", "--retry-interval-start=5m"]);
    sidecar.answers("/readyz", 200);
    in_parallel(0..count, |index| drop(world.claim(&format!("data-{index}")).handed_over().create()));
    wait_up_to(seconds(300), "every disk", || world.driver.disk_count() == count);
    sidecar.kill();
    in_parallel(0..count, |index| world.delete(CLAIM, &format!("data-{index}")));
    wait_up_to(seconds(300), "every claim to go", || world.list(CLAIM).is_empty());
    world.driver.heal();
}

/// How many watches of claims and PVs the API server has had from the sidecars.
fn watches(world: &World) -> usize {
    let mut requests = world.api_requests();
    requests.retain(|request| {
        request["verb"] == "watch"
            && [CLAIM, PV].iter().any(|kind| request["objectRef"]["resource"] == kind.plural)
    });
    requests.len()
}
