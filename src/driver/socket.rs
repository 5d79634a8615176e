//! A driver behind a Unix socket, and how we notice that it is gone.

use std::path::{Path, PathBuf};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};
use tonic::Code;

use super::channel::{Call, Channel};
use super::connection::{Connection, Endpoint};
use super::handshake;
use crate::model::CallError;
use crate::model::Capabilities;
use crate::model::Secret;
use crate::model::csi;

/// How long a call goes unanswered before we ask whether the driver is there at all.
const SUSPICIOUS_SILENCE: Duration = Duration::from_secs(10);
const LONGEST_PROBE: Duration = Duration::from_secs(30);
const PAUSE_BETWEEN_PROBES: Duration = Duration::from_secs(2);

pub struct Socket {
    path: PathBuf,
    timeout: Duration,
    node_info: bool,
    replaces_in_tree: fn(&str) -> bool,
}

struct GrpcConnection {
    channel: Channel,
    capabilities: Capabilities,
    suspicion: Arc<Notify>,
    loss: Shared<BoxFuture<'static, String>>,
    watchdog: AbortHandle,
}

impl Socket {
    /// `node_info` adds NodeGetInfo to the handshake. `replaces_in_tree` says, of a driver's name, whether its
    /// metrics have the `migrated` label.
    pub fn new(path: &Path, timeout: Duration, node_info: bool, replaces_in_tree: fn(&str) -> bool) -> Self {
        Self { path: path.to_owned(), timeout, node_info, replaces_in_tree }
    }
}

#[async_trait(?Send)]
impl Endpoint for Socket {
    async fn connect(&self) -> Result<Rc<dyn Connection>, String> {
        let place = format!("CSI driver at {}", self.path.display());
        let at_place = move |cause: String| format!("{place}: {cause}");
        let (mut channel, closed) = Channel::open(&self.path, self.timeout).await.map_err(&at_place)?;
        let capabilities =
            handshake::run(&mut channel, self.node_info, self.replaces_in_tree).await.map_err(&at_place)?;

        let suspicion = Arc::new(Notify::new());
        let hung = tokio::spawn(until_hung(channel.clone(), Arc::clone(&suspicion)));
        let watchdog = hung.abort_handle();
        let loss = async move {
            at_place(tokio::select! {
                _ = closed => "the connection has closed".into(),
                Ok(cause) = hung => cause,
            })
        };
        Ok(Rc::new(GrpcConnection {
            channel,
            capabilities,
            suspicion,
            loss: loss.boxed().shared(),
            watchdog,
        }))
    }
}

/// A driver that answers anything at all while the Probe is out is merely busy.
async fn until_hung(mut channel: Channel, suspicion: Arc<Notify>) -> String {
    channel.timeout = channel.timeout.min(LONGEST_PROBE);
    loop {
        suspicion.notified().await;
        let answers = channel.answers();
        if timed_out(&channel.call(csi::ProbeRequest {}, false).await) && channel.answers() == answers {
            return format!("a call went unanswered, and so did a Probe for {:?}", channel.timeout);
        }
        sleep(PAUSE_BETWEEN_PROBES).await;
    }
}

fn timed_out<T>(outcome: &Result<T, CallError>) -> bool {
    outcome.as_ref().is_err_and(|error| error.code == Code::DeadlineExceeded && !error.from_driver)
}

impl GrpcConnection {
    async fn call<C: Call>(&self, request: C, migrated: bool) -> Result<C::Reply, CallError> {
        let mut call = pin!(self.channel.call(request, migrated));
        loop {
            let finished = timeout(SUSPICIOUS_SILENCE, &mut call).await.ok();
            if finished.as_ref().is_none_or(timed_out) {
                self.suspicion.notify_one();
            }
            if let Some(outcome) = finished {
                return outcome;
            }
        }
    }
}

impl Drop for GrpcConnection {
    fn drop(&mut self) {
        self.watchdog.abort();
    }
}

#[async_trait(?Send)]
impl Connection for GrpcConnection {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    async fn create_volume(
        &self,
        request: csi::CreateVolumeRequest,
        secret: &Secret,
        migrated: bool,
    ) -> Result<Option<csi::Volume>, CallError> {
        Ok(self
            .call(csi::CreateVolumeRequest { secrets: secret.expose(), ..request }, migrated)
            .await?
            .volume)
    }

    async fn delete_volume(&self, id: &str, secret: &Secret, migrated: bool) -> Result<(), CallError> {
        self.call(csi::DeleteVolumeRequest { volume_id: id.into(), secrets: secret.expose() }, migrated)
            .await
            .map(drop)
    }

    async fn capacity(
        &self,
        request: csi::GetCapacityRequest,
    ) -> Result<csi::GetCapacityResponse, CallError> {
        self.call(request, false).await
    }

    async fn lost(&self) -> String {
        self.loss.clone().await
    }
}
