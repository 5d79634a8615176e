//! Much work at once, waiting when the sidecar starts. Each run has a new cluster.

use std::path::Path;
use std::time::{Duration, Instant};

use testkit::kind::{CLAIM, PV};
use testkit::{Call, World, seconds};

use crate::measure::{Figure, PEAK_MEMORY, assert_at_work, launch, stage, until_quiet};
use crate::objects;

pub fn create(binary: &Path, count: usize, rest: Duration) -> [Figure; 4] {
    let world = stage();
    world.cluster.etcd.store((0..count).map(|index| (CLAIM, objects::pending_claim(&world, index))));
    let figures = work_off(&world, binary, "ADDED", count, rest);
    assert_eq!(world.driver.disk_count(), count, "each PV must have one disk");
    figures
}

pub fn delete(binary: &Path, count: usize) -> [Figure; 4] {
    let world = stage();
    world.cluster.etcd.store((0..count).map(|index| (PV, objects::volume(&world, index, "Released"))));
    let figures = work_off(&world, binary, "DELETED", count, Duration::ZERO);
    assert!(world.driver.calls(Call::Delete) >= count, "each PV must take its disk with it");
    figures
}

/// Runs the sidecar until so many PVs have had this change, and for `rest` after that.
fn work_off(world: &World, binary: &Path, change: &str, count: usize, rest: Duration) -> [Figure; 4] {
    until_quiet(world, None);
    let mut volumes = world.api().watch(PV, "");
    let (began, sidecar) = (Instant::now(), launch(world, binary));
    let mut done = 0;
    while done < count {
        match volumes.next(seconds(1)) {
            Some((seen, _)) => done += usize::from(seen == change),
            None => assert_at_work(&sidecar, began),
        }
    }
    let rate = count as f64 / began.elapsed().as_secs_f64();
    let end = Instant::now() + rest;
    // Events trail the volumes, and their cost counts.
    until_quiet(world, Some(&sidecar));
    let cpu_time = sidecar.cpu_time();
    std::thread::sleep(end - Instant::now());
    [
        ("volumes a second", rate),
        ("sidecar CPU for each, ms", cpu_time.as_secs_f64() * 1000.0 / count as f64),
        (PEAK_MEMORY, sidecar.peak_mib()),
        ("memory afterwards, MiB", sidecar.resident_mib()),
    ]
}
