//! The whole of what the sidecar asks of a driver. `Socket` answers over gRPC; the simulation from memory.

use std::fmt;
use std::rc::Rc;

use async_trait::async_trait;
use tonic::Code;

use super::csi;
use crate::config::Config;
use crate::model::{Map, Secret};

#[async_trait(?Send)]
pub trait Endpoint {
    /// One try at connecting and at the whole handshake. The error says what is wrong, for an operator.
    async fn connect(&self) -> Result<Rc<dyn Session>, String>;
}

/// One connection to a driver that has passed the handshake. Every call has the `--timeout` deadline.
#[async_trait(?Send)]
pub trait Session {
    fn profile(&self) -> &Profile;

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

/// What the handshake learned.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    pub name: String,
    /// CONTROLLER_SERVICE and CREATE_DELETE_VOLUME.
    pub provisions: bool,
    pub topology: bool,
    pub attaches: bool,
    pub snapshots: bool,
    pub clones: bool,
    pub modifies: bool,
    pub single_node_multi_writer: bool,
    /// From NodeGetInfo, in node deployment, if the reply has a topology.
    pub local_segment: Option<Map>,
}

impl Profile {
    pub fn uses_topology(&self, config: &Config) -> bool {
        self.topology && config.gates.topology
    }

    pub fn check_provisions(&self) -> Result<(), String> {
        let lack = "CSI driver does not support dynamic provisioning: it must report the capabilities \
                    CONTROLLER_SERVICE and CREATE_DELETE_VOLUME";
        if self.provisions { Ok(()) } else { Err(lack.into()) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct CallError {
    pub code: Code,
    pub message: String,
    /// The driver itself sent this status. Any other failure says nothing about what the driver did.
    pub from_driver: bool,
}

impl CallError {
    /// As gRPC's Go library spells it, since dashboards and alerts match on that.
    pub fn code_name(&self) -> String {
        match self.code {
            Code::Ok => "OK".into(),
            Code::Cancelled => "Canceled".into(),
            code => format!("{code:?}"),
        }
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "rpc error: code = {} desc = {}", self.code_name(), self.message)
    }
}
