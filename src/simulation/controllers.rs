//! Kubernetes' own part: the PV controller, PV protection and the scheduler, each after a while.

use std::rc::Rc;

use tokio::time::sleep;

use super::dice::some_time;
use super::objects::PV_PROTECTION;
use super::store::Store;
use super::world::World;
use crate::model::{Claim, Key, Kind, Node, Pv, names};

/// Never returns.
pub async fn run(world: Rc<World>) {
    let store = &world.store;
    let [claims, volumes, nodes] = [Kind::Claim, Kind::Pv, Kind::Node].map(|kind| store.signal(kind));
    loop {
        store.all().into_iter().for_each(|volume| reconcile(store, volume));
        store.all().into_iter().for_each(|claim| schedule(store, claim));
        tokio::select! {
            biased;
            () = claims.raised() => {}
            () = volumes.raised() => {}
            () = nodes.raised() => {}
        }
        sleep(some_time(2.0)).await;
    }
}

fn reconcile(store: &Store, mut volume: Pv) {
    let Some(wanted) = &volume.spec.claim_ref else { return };
    let claim = store
        .get::<Claim>(&Key::new(&wanted.namespace, &wanted.name))
        .filter(|claim| wanted.is_to(&claim.metadata));
    let phase = match claim {
        Some(mut claim) if claim.is_unbound() => {
            (claim.spec.volume_name, claim.status.phase) = (volume.metadata.name.clone(), "Bound".into());
            store.put(claim);
            "Bound"
        }
        Some(claim) if claim.spec.volume_name == volume.metadata.name => "Bound",
        _ => "Released",
    };
    let is_unprotected =
        phase != "Bound" && volume.metadata.is_deleting() && volume.metadata.has_finalizer(PV_PROTECTION);
    if is_unprotected || volume.status.phase != phase {
        volume.metadata.finalizers.retain(|each| !is_unprotected || each != PV_PROTECTION);
        volume.status.phase = phase.into();
        store.put(volume);
    }
}

fn schedule(store: &Store, mut claim: Claim) {
    let is_waiting = claim.is_unbound() && claim.class_name() == "late" && claim.selected_node().is_none();
    if let Some(node) = is_waiting.then(|| fastrand::choice(store.all::<Node>())).flatten() {
        claim.metadata.annotations.insert(names::SELECTED_NODE.into(), node.metadata.name);
        store.put(claim);
    }
}
