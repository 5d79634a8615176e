//! All that is read to explain some claims. Each read may fail on its own, as with a tenant's permissions.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use futures::{StreamExt, stream};
use k8s_openapi::jiff::Timestamp;

use super::inputs::Inputs;
use crate::cli::read::Reader;
use crate::cli::read::drivers::{Drivers, driver_for};
use crate::cli::read::leases::{self, intents_in, unconfirmed_in};
use crate::cli::read::objects::{Event, Pod};
use crate::cli::read::sidecar::{Settings, SidecarLeases};
use crate::cluster::status::Status;
use crate::cluster::{ApiResult, Scope};
use crate::controller::cache::Nodes;
use crate::journal::page::Record;
use crate::journal::unconfirmed::Unconfirmed;
use crate::model::{Claim, Class, Lease, Pv};
use crate::plan::in_tree::TranslateError;
use crate::plan::ownership::Ownership;

const READS_AT_ONCE: usize = 16;

pub struct ClusterState {
    pub now: Timestamp,
    pub classes: ApiResult<Vec<Class>>,
    pub drivers: Drivers,
    /// The names in the published statuses.
    pub publishers: ApiResult<BTreeSet<String>>,
    pub intents: ApiResult<Vec<Record>>,
    pub unconfirmed: Vec<Unconfirmed>,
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
            unconfirmed: leases.as_ref().map(|(all, _)| unconfirmed_in(all)).unwrap_or_default(),
            sidecars: BTreeMap::new(),
            nodes: BTreeMap::new(),
            inputs: BTreeMap::new(),
            classes,
            drivers,
            pods,
            events,
        };
        for (driver, node) in BTreeSet::from_iter(claims.iter().filter_map(|claim| cluster.place_of(claim))) {
            let found =
                leases.as_ref().map(|(all, at)| SidecarLeases::find(all, *at, &driver, node.as_deref()));
            cluster.sidecars.insert((driver, node), found.map_err(Clone::clone));
        }
        let sidecars = stream::iter(cluster.sidecars.clone()).map(async |(place, sidecar)| match sidecar {
            Ok(sidecar) => (place, Ok(sidecar.with_pod(reader).await)),
            unread => (place, unread),
        });
        (cluster.sidecars, cluster.inputs) = tokio::join!(
            sidecars.buffer_unordered(READS_AT_ONCE).collect(),
            cluster.read_inputs(reader, claims)
        );
        for (driver, _) in cluster.sidecars.keys() {
            cluster.nodes.entry(driver.clone()).or_insert_with(|| cluster.drivers.nodes_of(driver));
        }
        cluster
    }

    async fn read_inputs(&self, reader: &Reader, claims: &[Claim]) -> BTreeMap<String, Inputs> {
        let inputs = stream::iter(claims).map(async |claim| {
            let class = self.translated_class_of(claim).and_then(Result::ok);
            let inputs =
                Inputs::read(reader, claim, class.as_deref(), self.volume_name(claim).as_deref()).await;
            (claim.metadata.uid.clone(), inputs)
        });
        // Without its name, only a PV's claimRef shows that it is a claim's.
        let nameless = claims.iter().filter(|claim| self.volume_name(claim).is_none());
        let nameless = BTreeSet::from_iter(nameless.map(|claim| claim.metadata.uid.as_str()));
        let volumes = async {
            let is_wanted = |volume: &Pv| volume.claim_uid().is_some_and(|uid| nameless.contains(uid));
            if nameless.is_empty() { Ok(Vec::new()) } else { reader.list(&Scope::default(), is_wanted).await }
        };
        let (mut inputs, volumes): (BTreeMap<_, _>, _) =
            tokio::join!(inputs.buffer_unordered(READS_AT_ONCE).collect(), volumes);
        for volume in volumes.unwrap_or_default() {
            if let Some(inputs) = volume.claim_uid().and_then(|uid| inputs.get_mut(uid)) {
                inputs.volume = Ok(Some(volume));
            }
        }
        inputs
    }

    /// `None` if it depends on flags that are not published.
    fn volume_name(&self, claim: &Claim) -> Option<String> {
        if !claim.is_unbound() {
            return Some(claim.spec.volume_name.clone());
        }
        let by_flags = || Some(self.settings_for(claim)?.config.naming.volume(&claim.metadata.uid));
        self.intent_of(claim).map(|record| record.intent.volume.clone()).or_else(by_flags)
    }

    /// As the driver understands it.
    pub fn translated_class_of(&self, claim: &Claim) -> Option<Result<Rc<Class>, TranslateError>> {
        let class = Rc::new(self.class_of(claim)?.clone());
        Some(Ownership::new(driver_for(&class.provisioner), None, None).translate(&class))
    }

    pub fn settings_for(&self, claim: &Claim) -> Option<Settings> {
        self.sidecar_of(claim)?.as_ref().ok()?.settings()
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

    pub fn intents_of(&self, claim: &Claim) -> impl Iterator<Item = &Record> {
        self.intents.iter().flatten().filter(|record| record.intent.claim_uid == claim.metadata.uid)
    }

    /// The one whose request is still to be repeated.
    pub fn intent_of(&self, claim: &Claim) -> Option<&Record> {
        self.intents_of(claim).find(|record| record.status.is_current())
    }

    /// Newest first.
    pub fn events_on(&self, claim: &Claim) -> impl Iterator<Item = &Event> {
        self.events.iter().flatten().rev().filter(|event| event.about_uid == claim.metadata.uid)
    }
}
