//! What tenants and operators do to claims, PVs, nodes, classes and snapshots.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::api::LONGEST_DELAY;
use super::clock::now;
use super::dice::{chance, seconds};
use super::objects::{self, CLASSES, NAMESPACE, SECRET, handle};
use super::world::World;
use crate::model::{Attachment, Claim, Key, Kind, Node, Pv, Snapshot, names};

/// Assumed: nobody binds, fills, retains and removes a PV while the request that saves it is still on its way.
const SHORTEST_KEPT_LIFE: i64 = 30;

pub type Action = fn(&World) -> Option<()>;

/// Each with its weight.
pub const ACTIONS: [(u32, Action); 12] = [
    (14, add_claim),
    (7, delete_claim),
    (3, keep_everything),
    (2, retain),
    (1, delete_volume),
    (2, import),
    (2, attach_or_detach),
    (2, replace_node),
    (1, move_claim),
    (2, upset_class),
    (1, delete_snapshot),
    (1, delete_secret),
];

pub fn add_claim(world: &World) -> Option<()> {
    let store = &world.store;
    let source = match fastrand::u8(..8) {
        0 => Some((
            Kind::Snapshot,
            fastrand::choice(store.all()).unwrap_or_else(|| objects::add_snapshot(store)).metadata,
        )),
        1 => fastrand::choice(store.all::<Claim>()).map(|claim| (Kind::Claim, claim.metadata)),
        _ => None,
    };
    // Few names, so that new claims take those of old ones.
    let name = format!("claim-{}", fastrand::u8(..8));
    let class = CLASSES[[0, 0, 1, 1, 1, 2][fastrand::usize(..6)]];
    let claim = objects::claim(&name, class, source.as_ref().map(|(kind, meta)| (*kind, meta)), chance(0.1));
    store.get::<Claim>(&claim.metadata.key()).is_none().then(|| store.put(claim))
}

fn delete_claim(world: &World) -> Option<()> {
    let claims = world.store.all::<Claim>();
    let pending: Vec<&Claim> = claims.iter().filter(|claim| claim.is_unbound() && chance(0.6)).collect();
    let claim = fastrand::choice(pending).or_else(|| fastrand::choice(&claims))?;
    world.store.delete(Kind::Claim, &claim.metadata.key());
    Some(())
}

/// No sidecar can honour a change that comes after its last look, and before its call.
fn is_past_saving(world: &World, id: &str) -> bool {
    let condemned = world.audit.condemned.borrow();
    condemned.get(id).is_some_and(|read| read.elapsed() <= Duration::from_secs_f64(LONGEST_DELAY + 1.0))
}

fn set_retain(world: &World, mut volume: Pv) -> Option<()> {
    if volume.has_delete_policy() {
        (!is_past_saving(world, handle(&volume))).then_some(())?;
        volume.spec.persistent_volume_reclaim_policy = "Retain".into();
        world.audit.note_volume(world, &volume);
        world.store.put(volume);
    }
    Some(())
}

fn retain(world: &World) -> Option<()> {
    let volumes = world.store.all::<Pv>();
    let released = volumes.iter().find(|volume| volume.is_released() && volume.has_delete_policy());
    set_retain(world, released.or_else(|| fastrand::choice(&volumes))?.clone())
}

/// A claim is deleted, and while its volume waits to be detached it is retained after all, unseen by any watch.
pub async fn have_second_thoughts(world: &World) -> Option<()> {
    let volume = fastrand::choice(world.store.all::<Pv>())?;
    let (key, claim) = (volume.metadata.key(), volume.spec.claim_ref?);
    world.store.put(objects::attachment(&key.name));
    world.store.delete(Kind::Claim, &Key::new(claim.namespace, claim.name));
    sleep(seconds(10..20)).await;
    world.weather.borrow_mut().stalls.insert(Kind::Pv, Instant::now() + seconds(1..30));
    set_retain(world, world.store.get(&key)?);
    world.store.delete(Kind::Attachment, &key);
    Some(())
}

fn may_be_removed(volume: &Pv) -> bool {
    let age = now().as_second() - volume.metadata.creation_timestamp.unwrap().seconds;
    // Assumed: a PV written by hand stays until the request for its disk has been answered.
    age >= SHORTEST_KEPT_LIFE && volume.metadata.annotation(names::PROVISIONED_BY).is_some()
}

/// Keeps the data and removes the objects, as before a move to another cluster.
pub fn keep_everything(world: &World) -> Option<()> {
    for volume in world.store.all::<Pv>().into_iter().filter(|volume| may_be_removed(volume) && chance(0.8)) {
        let (key, claim) = (volume.metadata.key(), volume.spec.claim_ref.clone()?);
        set_retain(world, volume)?;
        world.store.delete(Kind::Claim, &Key::new(claim.namespace, claim.name));
        world.store.delete(Kind::Pv, &key);
    }
    Some(())
}

fn delete_volume(world: &World) -> Option<()> {
    let volume = fastrand::choice(world.store.all::<Pv>()).filter(may_be_removed)?;
    // Assumed: a PV that was saved without the right to patch it is not deleted ahead of its volume.
    (volume.metadata.has_finalizer(names::VOLUME_FINALIZER) || !volume.has_delete_policy()).then_some(())?;
    world.store.delete(Kind::Pv, &volume.metadata.key());
    Some(())
}

/// An operator writes a PV for a disk that is half reported, or a second PV for one that is in use.
fn import(world: &World) -> Option<()> {
    let (volumes, disks) = (world.store.all::<Pv>(), world.cloud.disks.borrow().clone());
    let is_in_use =
        |id: &str| volumes.iter().any(|volume| handle(volume) == id && volume.status.phase == "Bound");
    let half_reported = disks
        .iter()
        .find(|(id, disk)| !disk.is_reported && !world.audit.condemned.borrow().contains_key(*id));
    let (id, disk) = half_reported.or_else(|| disks.iter().find(|(id, _)| is_in_use(id) && chance(0.3)))?;
    let claims = world.store.all::<Claim>();
    let claim = claims.iter().find(|claim| claim.is_unbound() && disk.name.ends_with(&claim.metadata.uid));
    let volume = objects::imported(&format!("imported-{}-{}", disk.zone, world.store.version()), id, claim);
    world.audit.note_volume(world, &volume);
    world.store.put(volume);
    Some(())
}

fn attach_or_detach(world: &World) -> Option<()> {
    match fastrand::choice(world.store.all::<Attachment>()).filter(|_| fastrand::bool()) {
        Some(attachment) => world.store.delete(Kind::Attachment, &attachment.metadata.key()),
        None => {
            world.store.put(objects::attachment(&fastrand::choice(world.store.all::<Pv>())?.metadata.name))
        }
    }
    Some(())
}

fn replace_node(world: &World) -> Option<()> {
    if chance(0.8) {
        objects::add_node(&world.store);
    }
    let key = fastrand::choice(world.store.all::<Node>())?.metadata.key();
    world.store.delete(Kind::Node, &key);
    fastrand::bool().then(|| world.store.delete(Kind::CsiNode, &key))
}

fn move_claim(world: &World) -> Option<()> {
    let mut claim = fastrand::choice(world.store.all::<Claim>())?;
    claim.metadata.annotations.remove(names::SELECTED_NODE)?;
    world.store.put(claim);
    Some(())
}

fn upset_class(world: &World) -> Option<()> {
    let name = fastrand::choice(CLASSES)?;
    world.store.delete(Kind::Class, &Key::global(name));
    if chance(0.3) {
        world.audit.had_class_change.set(true);
        world.store.put(objects::class(name, "changed"));
    }
    Some(())
}

fn delete_snapshot(world: &World) -> Option<()> {
    world.store.delete(Kind::Snapshot, &fastrand::choice(world.store.all::<Snapshot>())?.metadata.key());
    Some(())
}

fn delete_secret(world: &World) -> Option<()> {
    world.store.delete(Kind::Secret, &Key::new(NAMESPACE, SECRET));
    Some(())
}
