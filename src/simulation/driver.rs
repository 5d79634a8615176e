//! The driver as one process reaches it. It knows a disk by zone and name, so a changed request makes a second one.

use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::task::spawn_local;
use tokio::time::sleep;
use tonic::Code;
use tracing::trace;

use super::clock::is_ahead;
use super::cloud::Disk;
use super::dice::{chance, some_time};
use super::fuse::Fuse;
use super::objects::{DRIVER, ZONE_KEY};
use super::world::World;
use crate::driver::{Connection, Endpoint};
use crate::model::CallError;
use crate::model::Capabilities;
use crate::model::Secret;
use crate::model::csi;
use crate::model::csi::volume_content_source::Type;

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Socket {
    pub world: Rc<World>,
    pub fuse: Rc<Fuse>,
    /// Whether the process has said that it works without its journal.
    pub is_unjournaled: Rc<dyn Fn() -> bool>,
}

struct FakeConnection {
    socket: Socket,
    capabilities: Capabilities,
    restarts: u32,
}

fn error(code: Code, from_driver: bool) -> CallError {
    CallError { code, message: "simulated".into(), from_driver }
}

fn any_code() -> Code {
    Code::from_i32(fastrand::i32(1..=16))
}

#[async_trait(?Send)]
impl Endpoint for Socket {
    async fn connect(&self) -> Result<Rc<dyn Connection>, String> {
        if is_ahead(self.world.weather.borrow().driver_down_until) {
            return Err("connection refused".into());
        }
        let (provisions, topology, attaches, snapshots, clones, modifies) =
            (true, true, true, true, true, true);
        let name = DRIVER.into();
        let capabilities = Capabilities {
            name,
            provisions,
            topology,
            attaches,
            snapshots,
            clones,
            modifies,
            ..Capabilities::default()
        };
        Ok(Rc::new(FakeConnection {
            socket: self.clone(),
            capabilities,
            restarts: self.world.cloud.restarts.get(),
        }))
    }
}

impl FakeConnection {
    /// What the driver does, and what the caller hears of it.
    fn create(&self, request: &csi::CreateVolumeRequest) -> Result<csi::Volume, CallError> {
        let world = &self.socket.world;
        let mut disks = world.cloud.disks.borrow_mut();
        if disks.values().any(|disk| disk.name == request.name && disk.is_busy) {
            return Err(error(Code::Aborted, true));
        }
        let mishap = chance(world.weather.borrow().driver_trouble).then(|| fastrand::u8(..6));
        if mishap == Some(0) {
            return Err(error(any_code(), chance(0.8)));
        }
        let wished = request.accessibility_requirements.as_ref().and_then(|wishes| wishes.preferred.first());
        let zone = wished.map_or("a", |topology| &topology.segments[ZONE_KEY]);
        let id = format!("{zone}/{}", request.name);
        let source =
            request.volume_content_source.clone().and_then(|source| source.r#type).map(
                |source| match source {
                    Type::Snapshot(snapshot) => snapshot.snapshot_id,
                    Type::Volume(volume) => volume.volume_id,
                },
            );
        let disk = disks.entry(id.clone()).or_insert_with(|| {
            trace!(id, "Made a disk");
            let (is_too_small, is_busy) = (mishap.is_some() && chance(0.15), mishap == Some(1));
            Disk {
                name: request.name.clone(),
                zone: zone.into(),
                source,
                is_too_small,
                is_busy,
                is_reported: false,
                is_kept: false,
            }
        });
        if disk.is_busy {
            let (world, id) = (world.clone(), id.clone());
            spawn_local(async move {
                sleep(some_time(60.0)).await;
                world.cloud.disks.borrow_mut().entry(id).and_modify(|disk| disk.is_busy = false);
            });
        }
        match mishap {
            Some(1 | 2) => Err(error(Code::DeadlineExceeded, false)),
            Some(3) => Err(error(any_code(), false)),
            Some(4) => Err(error(
                [Code::Cancelled, Code::DeadlineExceeded, Code::Unavailable, Code::Aborted]
                    [fastrand::usize(..4)],
                true,
            )),
            _ if mishap.is_some() && chance(0.2) => Ok(csi::Volume::default()),
            _ => {
                disk.is_reported = true;
                Ok(csi::Volume {
                    volume_id: id,
                    capacity_bytes: if disk.is_too_small { 1 } else { 0 },
                    content_source: request.volume_content_source.clone(),
                    accessible_topology: vec![csi::Topology {
                        segments: [(ZONE_KEY.into(), zone.into())].into(),
                    }],
                    ..csi::Volume::default()
                })
            }
        }
    }

    async fn deliver<T>(&self, outcome: Result<T, CallError>) -> Result<T, CallError> {
        self.socket.fuse.burn().await;
        let timed_out = outcome.as_ref().is_err_and(|error| error.code == Code::DeadlineExceeded);
        tokio::select! {
            biased;
            _ = self.lost() => Err(error(Code::Unknown, false)),
            () = sleep(if timed_out { TIMEOUT } else { some_time(5.0) }) => outcome,
        }
    }
}

#[async_trait(?Send)]
impl Connection for FakeConnection {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    async fn create_volume(
        &self,
        request: csi::CreateVolumeRequest,
        _: &Secret,
        _: bool,
    ) -> Result<Option<csi::Volume>, CallError> {
        let audit = &self.socket.world.audit;
        self.socket.fuse.burn().await;
        let was_open = audit.note_request(&self.socket.world, &request, (self.socket.is_unjournaled)());
        let outcome = self.create(&request);
        trace!(request.name, outcome = ?outcome.as_ref().map(|volume| &volume.volume_id), "CreateVolume");
        let outcome = self.deliver(outcome).await;
        audit.note_answer(&request, &outcome, was_open);
        outcome.map(Some)
    }

    async fn delete_volume(&self, id: &str, _: &Secret, _: bool) -> Result<(), CallError> {
        let world = &self.socket.world;
        self.socket.fuse.burn().await;
        trace!(id, "DeleteVolume");
        world.audit.note_deletion(world, id);
        let is_troubled = chance(world.weather.borrow().driver_trouble);
        if !is_troubled || chance(0.5) {
            world.cloud.disks.borrow_mut().remove(id);
        }
        self.deliver(if is_troubled { Err(error(any_code(), chance(0.5))) } else { Ok(()) }).await
    }

    async fn capacity(&self, _: csi::GetCapacityRequest) -> Result<csi::GetCapacityResponse, CallError> {
        Err(error(Code::Unimplemented, true))
    }

    async fn lost(&self) -> String {
        let cloud = &self.socket.world.cloud;
        cloud.restarted.until(|| cloud.restarts.get() != self.restarts).await;
        "the driver has stopped".into()
    }
}
