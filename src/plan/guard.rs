//! The guard: a stale intent must never destroy data.
//!
//! The danger is an intent that outlived its PV. Repeating its request then returns a disk that someone has kept.

use std::rc::Rc;
use std::time::Duration;

use super::disk::VolumeHandle;
use super::intent::Intent;
use crate::model::{Pv, names};

/// Too short for anyone to have bound a volume, filled it, retained it and removed its PV.
pub const MOMENT: Duration = Duration::from_secs(10);

/// With fewer digits, a name such as `copy-1` would too often fit its claim's UID by chance.
const SHORTEST_TELLING_UID: usize = 4;

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// The volume is the intent's alone, to save or delete as usual.
    Proceed,
    /// It may hold data, so it may be recorded but not deleted.
    Keep,
    /// This PV already stands for the volume, so nothing is left to do.
    Tracked(String),
    /// The PV of the intent's name stands for another claim or disk.
    Clash(String),
}

/// `disks` are the spellings of the volume that the driver returned; `others` are all PVs with one of those or
/// with the intent's name.
pub fn judge(
    driver: &str,
    intent: &Intent,
    disks: &[VolumeHandle],
    others: &[Rc<Pv>],
    suspect: bool,
) -> Verdict {
    let is_same_disk = |volume: &&Rc<Pv>| {
        VolumeHandle::of_volume(driver, volume)
            .is_some_and(|theirs| disks.iter().any(|ours| ours.may_be(&theirs)))
    };
    let namesake = others.iter().find(|volume| volume.metadata.name == intent.volume);
    match (others.iter().find(is_same_disk), namesake) {
        (Some(volume), _) => Verdict::Tracked(volume.metadata.name.clone()),
        (None, Some(volume)) => {
            let other = if volume.claim_uid() == Some(&intent.claim_uid) { "disk" } else { "claim" };
            Verdict::Clash(format!("the PV {} exists, but for another {other}", intent.volume))
        }
        (None, None) if suspect => Verdict::Keep,
        (None, None) => Verdict::Proceed,
    }
}

/// Whether a provisioner made this PV for the claim that it names, so that its id came from the driver.
pub fn is_provisioned(volume: &Pv) -> bool {
    let meta = &volume.metadata;
    let shortened = meta.name.rsplit('-').next().filter(|end| end.len() >= SHORTEST_TELLING_UID);
    let is_named_after = |uid: &str| {
        let is_shortened = shortened.is_some_and(|start| uid.replace('-', "").starts_with(start));
        !uid.is_empty() && (meta.name.ends_with(uid) || is_shortened)
    };
    meta.annotation(names::PROVISIONED_BY).is_some() && volume.claim_uid().is_some_and(is_named_after)
}

/// The PV among `others` that still needs the disk of `doomed`, if there is one.
///
/// Where the driver itself gave two volumes one id, as for shares on one server, it also knows what deleting one
/// of them means.
pub fn still_used_by<'a>(driver: &str, doomed: &Pv, others: &'a [Rc<Pv>]) -> Option<&'a Rc<Pv>> {
    let disk = VolumeHandle::of_volume(driver, doomed)?;
    let needs_it = |other: &Pv| {
        !other.has_delete_policy()
            || !(other.is_released() || is_provisioned(other) && is_provisioned(doomed))
    };
    others.iter().find(|other| {
        other.metadata.name != doomed.metadata.name
            && needs_it(other)
            && VolumeHandle::of_volume(driver, other).is_some_and(|theirs| disk.may_be(&theirs))
    })
}
