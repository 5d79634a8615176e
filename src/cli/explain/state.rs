//! All that is read to explain some claims. Each read may fail on its own, as with a tenant's rights.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, stream};
use k8s_openapi::jiff::Timestamp;

use super::inputs::Inputs;
use crate::cli::read::Reader;
use crate::cli::read::drivers::{Drivers, driver_for};
use crate::cli::read::leases::{self, intents_in};
use crate::cli::read::objects::{Event, Pod};
use crate::cli::read::sidecar::SidecarLeases;
use crate::cluster::status::Status;
use crate::cluster::{ApiResult, Scope};
use crate::controller::cache::Nodes;
use crate::journal::page::Record;
use crate::model::{Claim, Class, Lease};

const READS_AT_ONCE: usize = 16;

pub struct ClusterState {
    pub now: Timestamp,
    pub classes: ApiResult<Vec<Class>>,
    pub drivers: Drivers,
    /// The names in the published statuses.
    pub publishers: ApiResult<BTreeSet<String>>,
    pub intents: ApiResult<Vec<Record>>,
    /// The pending ones: no other can be waiting for a volume.
    pub pods: ApiResult<Vec<Pod>>,
    pub events: ApiResult<Vec<Event>>,
    /// By driver and selected node.
    pub sidecars: BTreeMap<(String, Option<String>), ApiResult<SidecarLeases>>,
    /// By driver.
    pub nodes: BTreeMap<String, ApiResult<Nodes>>,
    /// By the claim's UID.
    pub inputs: BTreeMap<String, Inputs>,
}

impl ClusterState {
    /// An empty namespace is all of them.
    pub async fn read(reader: &Reader, namespace: &str, claims: &[Claim]) -> Self {
        let all = Scope::default();
        let about = match claims {
            [claim] => format!("involvedObject.uid={}", claim.metadata.uid),
            _ => "involvedObject.kind=PersistentVolumeClaim".into(),
        };
        let (classes, drivers, leases, pods, events) = tokio::join!(
            reader.list(&all, |_| true),
            Drivers::read(reader),
            leases::everywhere(reader),
            reader.objects(namespace, "status.phase=Pending"),
            reader.events(namespace, &about),
        );
        let statuses =
            |all: &[Lease]| all.iter().filter_map(Status::read).map(|each| each.owner.driver).collect();
        let mut cluster = Self {
            now: Timestamp::now(),
            publishers: leases.as_ref().map(|(all, _)| statuses(all)).map_err(Clone::clone),
            intents: leases.as_ref().map(|(all, _)| intents_in(all)).map_err(Clone::clone),
            sidecars: BTreeMap::new(),
            nodes: BTreeMap::new(),
            inputs: BTreeMap::new(),
            classes,
            drivers,
            pods,
            events,
        };
        let places: BTreeSet<_> = claims.iter().filter_map(|claim| cluster.place_of(claim)).collect();
        let sidecars = stream::iter(places).map(async |(driver, node)| {
            let sidecar = match &leases {
                Ok((all, at)) => {
                    Ok(SidecarLeases::find(all, *at, &driver, node.as_deref()).with_pod(reader).await)
                }
                Err(error) => Err(error.clone()),
            };
            ((driver, node), sidecar)
        });
        let inputs = stream::iter(claims).map(async |claim| {
            let intent = cluster.intent_of(claim).map(|record| &*record.intent);
            (claim.metadata.uid.clone(), Inputs::read(reader, claim, cluster.class_of(claim), intent).await)
        });
        (cluster.sidecars, cluster.inputs) = tokio::join!(
            sidecars.buffer_unordered(READS_AT_ONCE).collect(),
            inputs.buffer_unordered(READS_AT_ONCE).collect()
        );
        for (driver, _) in cluster.sidecars.keys() {
            cluster.nodes.entry(driver.clone()).or_insert_with(|| cluster.drivers.nodes_of(driver));
        }
        cluster
    }

    pub fn class_of(&self, claim: &Claim) -> Option<&Class> {
        self.classes.iter().flatten().find(|class| class.metadata.name == claim.class_name())
    }

    /// From the class or, if that is gone or unreadable, from the claim.
    pub fn provisioner_of<'a>(&'a self, claim: &'a Claim) -> Option<&'a str> {
        self.class_of(claim).map(|class| class.provisioner.as_str()).or(claim.provisioner())
    }

    fn place_of(&self, claim: &Claim) -> Option<(String, Option<String>)> {
        Some((driver_for(self.provisioner_of(claim)?).into(), claim.selected_node().map(Into::into)))
    }

    pub fn sidecar_of(&self, claim: &Claim) -> Option<&ApiResult<SidecarLeases>> {
        self.sidecars.get(&self.place_of(claim)?)
    }

    pub fn intent_of(&self, claim: &Claim) -> Option<&Record> {
        self.intents.iter().flatten().find(|record| record.intent.claim_uid == claim.metadata.uid)
    }

    /// Newest first.
    pub fn events_on(&self, claim: &Claim) -> impl Iterator<Item = &Event> {
        self.events.iter().flatten().rev().filter(|event| event.about_uid == claim.metadata.uid)
    }
}
