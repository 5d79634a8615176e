//! The cluster's furniture.

use super::store::Store;
use crate::cluster::election::{Epoch, holder};
use crate::journal::page::Page;
use crate::model::*;

pub const DRIVER: &str = "sim.csi.test";
pub const ZONE_KEY: &str = "sim.csi.test/zone";
pub const NAMESPACE: &str = "default";
pub const PV_PROTECTION: &str = "kubernetes.io/pv-protection";
pub const CLASSES: [&str; 3] = ["now", "late", "kept"];
pub const SECRET: &str = "credentials";
const ATTRIBUTES: &str = "fast";

fn meta(namespace: &str, name: &str) -> Meta {
    Meta { namespace: namespace.into(), name: name.into(), ..Meta::default() }
}

fn map<const N: usize>(pairs: [(&str, &str); N]) -> Map {
    pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect()
}

/// Adds what a working cluster needs and this one lacks.
pub fn furnish(store: &Store) {
    for name in CLASSES.into_iter().filter(|name| store.get::<Class>(&Key::global(*name)).is_none()) {
        store.put(class(name, "plain"));
    }
    store.put_object(Kind::Secret, Key::new(NAMESPACE, SECRET), Secret::default().into());
    store.put(AttributesClass {
        metadata: meta("", ATTRIBUTES),
        driver_name: DRIVER.into(),
        parameters: map([("iops", "9")]),
    });
    while store.all::<Node>().len() < 2 {
        add_node(store);
    }
}

pub fn class(name: &str, flavour: &str) -> Class {
    let mut parameters = map([("flavour", flavour)]);
    if name == "now" {
        let key = "csi.storage.k8s.io/provisioner-secret";
        parameters.extend(map([(&format!("{key}-name"), SECRET), (&format!("{key}-namespace"), NAMESPACE)]));
    }
    Class {
        metadata: meta("", name),
        provisioner: DRIVER.into(),
        parameters,
        reclaim_policy: Some(if name == "kept" { "Retain" } else { "Delete" }.into()),
        volume_binding_mode: Some(if name == "late" { "WaitForFirstConsumer" } else { "Immediate" }.into()),
        ..Class::default()
    }
}

pub fn add_node(store: &Store) {
    let metadata = meta("", &format!("node-{}", store.version()));
    let registration = Registration { name: DRIVER.into(), topology_keys: vec![ZONE_KEY.into()] };
    store.put(CsiNode { metadata: metadata.clone(), spec: CsiNodeSpec { drivers: vec![registration] } });
    store.put(Node {
        metadata: Meta { labels: map([(ZONE_KEY, ["a", "b", "c"][fastrand::usize(..3)])]), ..metadata },
    });
}

/// Its handle is its name.
pub fn add_snapshot(store: &Store) -> Snapshot {
    let name = format!("snapshot-{}", store.version());
    let (bound_volume_snapshot_content_name, ready_to_use) = (Some(name.clone()), Some(true));
    let status = SnapshotStatus { bound_volume_snapshot_content_name, ready_to_use, restore_size: None };
    store.put(Snapshot { metadata: meta(NAMESPACE, &name), status });
    let snapshot: Snapshot = store.get(&Key::new(NAMESPACE, &name)).unwrap();
    store.put(SnapshotContent {
        metadata: meta("", &name),
        spec: ContentSpec {
            driver: DRIVER.into(),
            source_volume_mode: None,
            volume_snapshot_ref: reference(&snapshot.metadata),
        },
        status: ContentStatus { snapshot_handle: Some(name) },
    });
    snapshot
}

fn reference(to: &Meta) -> Reference {
    Reference {
        namespace: to.namespace.clone(),
        name: to.name.clone(),
        uid: to.uid.clone(),
        ..Reference::default()
    }
}

pub fn claim(name: &str, class: &str, source: Option<(Kind, &Meta)>, has_attributes: bool) -> Claim {
    let data_source = source.map(|(kind, source)| {
        let Resource { group, kind, .. } = kind.resource();
        Box::new(SourceReference {
            api_group: group.into(),
            kind: kind.into(),
            name: source.name.clone(),
            namespace: String::new(),
        })
    });
    let spec = ClaimSpec {
        access_modes: vec!["ReadWriteOnce".into()],
        resources: Resources {
            requests: vec![Amount { resource: "storage".into(), quantity: Quantity { text: "1Gi".into() } }],
        },
        storage_class_name: Some(class.into()),
        volume_attributes_class_name: has_attributes.then(|| ATTRIBUTES.into()),
        data_source,
        ..ClaimSpec::default()
    };
    let metadata = Meta { annotations: map([(names::STORAGE_PROVISIONER, DRIVER)]), ..meta(NAMESPACE, name) };
    Claim { metadata, spec, ..Claim::default() }
}

/// A PV that an operator writes for a disk that exists.
pub fn imported(name: &str, id: &str, claim: Option<&Claim>) -> Pv {
    let csi = CsiSource { driver: DRIVER.into(), volume_handle: id.into(), ..CsiSource::default() };
    let spec = VolumeSpec {
        source: VolumeSource { csi: Some(Box::new(csi)), ..VolumeSource::default() },
        claim_ref: claim.map(|claim| reference(&claim.metadata)),
        persistent_volume_reclaim_policy: "Retain".into(),
        ..VolumeSpec::default()
    };
    Pv { metadata: meta("", name), spec, ..Pv::default() }
}

pub fn attachment(volume: &str) -> Attachment {
    let source = AttachmentSource { persistent_volume_name: Some(volume.into()) };
    Attachment { metadata: meta("", volume), spec: AttachmentSpec { source, node_name: "node".into() } }
}

pub fn handle(volume: &Pv) -> &str {
    &volume.spec.source.csi.as_ref().unwrap().volume_handle
}

/// For the narration.
pub fn summary(object: &Object) -> String {
    let life = |meta: &Meta| {
        format!("{} deleting={} finalizers={}", meta.uid, meta.is_deleting(), meta.finalizers.len())
    };
    match object {
        Object::Claim(claim) => {
            let source = claim.spec.data_source.as_ref().map(|source| &source.name);
            let (class, node, volume) = (claim.class_name(), claim.selected_node(), &claim.spec.volume_name);
            format!("{} {class} node={node:?} source={source:?} volume={volume}", life(&claim.metadata))
        }
        Object::Pv(volume) => {
            let (policy, phase) = (&volume.spec.persistent_volume_reclaim_policy, &volume.status.phase);
            format!("{} {} {policy} {phase}", life(&volume.metadata), handle(volume))
        }
        Object::Snapshot(snapshot) => life(&snapshot.metadata),
        Object::Lease(lease) => match Page::read(lease) {
            Ok(page) => format!(
                "{:?}",
                Vec::from_iter(page.records.iter().map(|it| (&it.intent.volume, it.id % 1000, &it.status)))
            ),
            Err(_) => format!("{} {:?}", holder(lease), Epoch::of(lease)),
        },
        _ => String::new(),
    }
}
