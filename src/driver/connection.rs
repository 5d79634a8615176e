//! The whole of what the sidecar asks of a driver. `Socket` answers over gRPC; the simulation from memory.

use std::rc::Rc;

use async_trait::async_trait;

use crate::model::csi;
use crate::model::{CallError, Capabilities, Secret};

#[async_trait(?Send)]
pub trait Endpoint {
    /// One try at connecting and at the whole handshake. The error says what is wrong, for an operator.
    async fn connect(&self) -> Result<Rc<dyn Connection>, String>;
}

/// One connection to a driver that has passed the handshake. Every call has the `--timeout` deadline.
#[async_trait(?Send)]
pub trait Connection {
    fn capabilities(&self) -> &Capabilities;

    /// `migrated` is for the metrics: the volume is an in-tree plugin's.
    async fn create_volume(
        &self,
        request: csi::CreateVolumeRequest,
        secret: &Secret,
        migrated: bool,
    ) -> Result<Option<csi::Volume>, CallError>;

    async fn delete_volume(&self, id: &str, secret: &Secret, migrated: bool) -> Result<(), CallError>;

    async fn capacity(&self, request: csi::GetCapacityRequest)
    -> Result<csi::GetCapacityResponse, CallError>;

    /// Returns, with the cause, once the connection has closed or the driver has stopped answering.
    async fn lost(&self) -> String;
}
