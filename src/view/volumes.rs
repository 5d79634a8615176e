//! The PVs that need something done, and a few bytes for each of the rest.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::table::Table;
use crate::model::{Volume, names};
use crate::plan::disk::Disk;
use crate::plan::ownership::{Chore, Ownership};
use crate::work::digest;

#[derive(Default)]
pub struct Volumes {
    names: BTreeSet<u64>,
    /// Digests of a disk and of the name of a PV that stands for it. A match is only a reason to look closer.
    disks: BTreeSet<(u32, u32)>,
    chores: Table<Task>,
    was_listed: bool,
}

#[derive(Clone, Copy, PartialEq)]
struct Task {
    chore: Chore,
    /// A digest of what the chore depends on, so that correcting the PV has it tried again.
    inputs: u64,
}

fn disk_entry(volume: &Volume, driver: &str) -> Option<(u32, u32)> {
    Disk::of_volume(driver, volume)
        .map(|disk| (digest(&disk.name) as u32, digest(&volume.metadata.name) as u32))
}

impl Volumes {
    /// Says whether there has been a list before.
    pub fn begin_list(&mut self) -> bool {
        self.names.clear();
        self.disks.clear();
        self.chores.begin_list();
        std::mem::replace(&mut self.was_listed, true)
    }

    /// Returns the PVs that have a chore, or had one until now.
    pub fn end_list(&mut self) -> Vec<Rc<str>> {
        let names = self.with_chores();
        for name in self.chores.vanished() {
            self.chores.set(&name, None);
        }
        names
    }

    /// Says whether the PV's chore has changed.
    pub fn put(&mut self, volume: &Volume, ownership: &Ownership, may_patch: bool) -> bool {
        self.note_name(&volume.metadata.name);
        self.disks.extend(disk_entry(volume, &ownership.driver));
        let chore = ownership.chore(volume).filter(|chore| may_patch || *chore != Chore::AddFinalizer);
        let meta = &volume.metadata;
        let secret =
            [names::DELETION_SECRET_NAME, names::DELETION_SECRET_NAMESPACE].map(|key| meta.annotation(key));
        let zones = Vec::from_iter(meta.labels.iter().filter(|(key, _)| key.ends_with("kubernetes.io/zone")));
        let task = chore
            .map(|chore| Task { chore, inputs: digest((&meta.uid, secret, zones, volume.class_name())) });
        self.chores.set(&volume.metadata.name, task) != task
    }

    /// Says whether the PV had a chore.
    pub fn remove(&mut self, volume: &Volume, driver: &str) -> bool {
        self.names.remove(&digest(&volume.metadata.name));
        if let Some(entry) = disk_entry(volume, driver) {
            self.disks.remove(&entry);
        }
        self.chores.set(&volume.metadata.name, None).is_some()
    }

    /// For our own writes, which the watch has yet to show.
    pub fn note_name(&mut self, name: &str) {
        self.names.insert(digest(name));
    }

    pub fn has_name(&self, name: &str) -> bool {
        self.names.contains(&digest(name))
    }

    pub fn may_share_its_disk(&self, volume: &Volume, driver: &str) -> bool {
        disk_entry(volume, driver)
            .is_some_and(|own| self.disks.range((own.0, 0)..=(own.0, u32::MAX)).any(|entry| *entry != own))
    }

    pub fn chore(&self, name: &str) -> Option<Chore> {
        self.chores.get(name).map(|task| task.chore)
    }

    pub fn with_chores(&self) -> Vec<Rc<str>> {
        self.chores.iter().map(|(name, _)| name.into()).collect()
    }
}
