//! The promises, checked against what is true of the world and never against what a sidecar believes.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use tokio::time::Instant;
use tonic::Code;
use tracing::trace;

use super::listener::WARNED;
use super::objects::handle;
use super::world::World;
use crate::journal::page::{Page, Record};
use crate::model::CallError;
use crate::model::csi;
use crate::model::{Claim, Key, Lease, Object, Pv, Snapshot};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Promise {
    /// No DeleteVolume for a disk that is bound, or was retained.
    NoDataDestroyed,
    /// Every disk ends with a PV, deleted, parked, or named in a warning.
    NoVolumeLost,
    RequestsStayPinned,
    /// A source keeps its finalizer while a disk that is filled from it is unaccounted for.
    SourcesStayProtected,
    /// Once faults stop, every claim that can be is served, and all that should go goes.
    NothingStalls,
    NoPanic,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Violation {
    pub promise: Promise,
    detail: String,
}

impl Promise {
    pub fn broken(self, detail: impl Into<String>) -> Violation {
        Violation { promise: self, detail: detail.into() }
    }
}

#[derive(Default)]
pub struct Audit {
    first: RefCell<Option<Violation>>,
    /// By volume name, the request to which no sidecar has had a conclusive answer.
    unanswered: RefCell<BTreeMap<String, csi::CreateVolumeRequest>>,
    /// The requests that have had one.
    answered: RefCell<Vec<csi::CreateVolumeRequest>>,
    /// The volumes that no journal covers: started without one, or on a page that was replaced.
    uncovered: RefCell<BTreeSet<String>>,
    /// The volumes that one sidecar has deleted, and that the other is making again in a call that has not returned.
    remaking: RefCell<BTreeSet<String>>,
    /// The volumes whose intents a backup has brought back.
    revived: RefCell<BTreeSet<String>>,
    /// By disk, when a sidecar last read its PV as due for deletion.
    pub condemned: RefCell<BTreeMap<String, Instant>>,
    /// Two sidecars have worked at once, so one may repeat a request that the other has seen settled.
    pub had_overlap: Cell<bool>,
    /// A sidecar has worked without reading the journal, so it could not know which sources are being read.
    pub had_blind_spell: Cell<bool>,
    /// A class has been made again with other parameters, which parks its intents for good.
    pub had_class_change: Cell<bool>,
}

pub fn stored_intents(world: &World) -> Vec<Record> {
    world
        .store
        .all::<Lease>()
        .iter()
        .filter_map(|lease| Page::read(lease).ok())
        .flat_map(|page| page.records)
        .collect()
}

impl Audit {
    fn fail(&self, violation: Violation) {
        trace!(?violation, "A promise is broken");
        self.first.borrow_mut().get_or_insert(violation);
    }

    pub fn so_far(&self) -> Result<(), Violation> {
        self.first.borrow().clone().map_or(Ok(()), Err)
    }

    pub fn uncover(&self, volume: &str) {
        self.uncovered.borrow_mut().insert(volume.into());
    }

    pub fn note_revived(&self, volume: &str) {
        self.revived.borrow_mut().insert(volume.into());
    }

    fn is_excused(&self, volume: &str) -> bool {
        [&self.uncovered, &self.remaking].iter().any(|names| names.borrow().contains(volume))
            || WARNED.with_borrow(|warned| warned.contains(volume))
    }

    /// Says whether an earlier call is unanswered.
    pub fn note_request(
        &self,
        world: &World,
        request: &csi::CreateVolumeRequest,
        is_unjournaled: bool,
    ) -> bool {
        if is_unjournaled {
            self.uncover(&request.name);
        }
        if self.had_overlap.get() && self.answered.borrow().contains(request) {
            // Assumed: a sidecar is not killed in the very call that it sends as the other one closes the intent.
            if !stored_intents(world).iter().any(|record| record.intent.volume == request.name) {
                self.uncover(&request.name);
            } else if !world.cloud.disks.borrow().values().any(|disk| disk.name == request.name) {
                self.remaking.borrow_mut().insert(request.name.clone());
            }
            return false;
        }
        let earlier = self.unanswered.borrow_mut().insert(request.name.clone(), request.clone());
        let is_vouched_for =
            [&self.uncovered, &self.revived].iter().all(|names| !names.borrow().contains(&request.name));
        if earlier.as_ref().is_some_and(|earlier| earlier != request) && is_vouched_for {
            self.fail(Promise::RequestsStayPinned.broken(&request.name));
        }
        earlier.is_some()
    }

    pub fn note_answer(
        &self,
        request: &csi::CreateVolumeRequest,
        answer: &Result<csi::Volume, CallError>,
        was_open: bool,
    ) {
        self.remaking.borrow_mut().remove(&request.name);
        let is_conclusive = match answer {
            Ok(volume) => !volume.volume_id.is_empty(),
            Err(error) => match error.code {
                Code::Cancelled | Code::DeadlineExceeded | Code::Unavailable | Code::Aborted => false,
                Code::AlreadyExists | Code::Unauthenticated | Code::PermissionDenied => {
                    error.from_driver && !was_open
                }
                _ => error.from_driver,
            },
        };
        if is_conclusive {
            self.unanswered.borrow_mut().retain(|_, open| open != request);
            self.answered.borrow_mut().push(request.clone());
        }
    }

    pub fn note_read(&self, object: &Object) {
        if let Object::Pv(volume) = object
            && volume.is_released()
            && volume.has_delete_policy()
        {
            self.condemned.borrow_mut().insert(handle(volume).into(), Instant::now());
        }
    }

    /// A PV is being stored.
    pub fn note_volume(&self, world: &World, volume: &Pv) {
        self.unanswered.borrow_mut().remove(&volume.metadata.name);
        if let Some(disk) = world.cloud.disks.borrow_mut().get_mut(handle(volume)) {
            disk.is_kept |= !volume.has_delete_policy();
        }
    }

    pub fn note_deletion(&self, world: &World, id: &str) {
        let Some(disk) = world.cloud.disks.borrow().get(id).cloned() else { return };
        let is_bound = |volume: &Pv| handle(volume) == id && volume.status.phase == "Bound";
        if disk.is_kept || world.store.all().iter().any(is_bound) {
            self.fail(Promise::NoDataDestroyed.broken(format!("{disk:?}")));
        }
    }

    /// A sidecar is taking its finalizer off this snapshot or claim.
    pub fn note_release(&self, world: &World, source: &Object) {
        let source = match source {
            Object::Claim(claim) => {
                world.store.get(&Key::global(&claim.spec.volume_name)).map(|it| handle(&it).to_owned())
            }
            Object::Snapshot(snapshot) => Some(snapshot.metadata.name.clone()),
            _ => None,
        };
        let disks = world.cloud.disks.borrow();
        let mut readers =
            disks.values().filter(|disk| disk.source.is_some() && disk.source == source && !disk.is_reported);
        if let Some(disk) = readers.find(|disk| {
            !self.is_excused(&disk.name) && !self.had_overlap.get() && !self.had_blind_spell.get()
        }) {
            self.fail(Promise::SourcesStayProtected.broken(format!("{disk:?}")));
        }
    }

    /// What has to hold once the world has been left in peace.
    pub fn at_rest(&self, world: &World) -> Result<(), Violation> {
        self.so_far()?;
        let (volumes, intents, disks) =
            (world.store.all::<Pv>(), stored_intents(world), world.cloud.disks.borrow());
        let stall = |what: &str, name: &str| Err(Promise::NothingStalls.broken(format!("{what} {name}")));
        let is_rightly_parked =
            |it: &Record| it.status.parked.is_some() && (it.status.refused || self.had_class_change.get());
        if let Some(record) = intents.iter().find(|record| !is_rightly_parked(record)) {
            return stall("the intent for", &record.intent.volume);
        }
        for (id, disk) in disks.iter() {
            let is_tracked = volumes.iter().any(|volume| handle(volume) == id)
                || intents.iter().any(|it| it.intent.volume == disk.name);
            if !is_tracked && !disk.is_kept && !self.is_excused(&disk.name) {
                return Err(Promise::NoVolumeLost.broken(id));
            }
        }
        for volume in &volumes {
            if volume.is_released() && (volume.has_delete_policy() || volume.metadata.is_deleting()) {
                return stall("the PV", &volume.metadata.name);
            }
            if volume.status.phase == "Bound" && !disks.contains_key(handle(volume)) {
                return Err(Promise::NoDataDestroyed
                    .broken(format!("{} is bound, and has no disk", volume.metadata.name)));
            }
        }

        let (claims, snapshots) = (world.store.all::<Claim>(), world.store.all::<Snapshot>());
        let is_parked =
            |claim: &Claim| intents.iter().any(|record| record.intent.claim_uid == claim.metadata.uid);
        let sources = claims
            .iter()
            .filter(|claim| !claim.is_unbound())
            .map(|it| &it.metadata)
            .chain(snapshots.iter().map(|it| &it.metadata));
        let is_servable = |claim: &Claim| {
            let source = claim.spec.data_source.as_ref();
            !is_parked(claim)
                && source.is_none_or(|source| {
                    sources.clone().any(|it| it.name == source.name && !it.is_deleting())
                })
        };
        if let Some(claim) = claims.iter().find(|claim| claim.is_unbound() && is_servable(claim)) {
            return stall("the claim", &claim.metadata.name);
        }
        let is_read = |name: &str| {
            intents.iter().filter_map(|it| it.intent.source()).any(|source| source.key().name == name)
        };
        sources
            .clone()
            .find(|it| it.is_deleting() && !is_read(&it.name))
            .map_or(Ok(()), |it| stall("the source", &it.name))
    }
}
