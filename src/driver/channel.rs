//! gRPC calls on one HTTP/2 connection, which is never redialled: a new connection may be a new driver.

use std::fmt::Debug;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::FutureExt;
use http::Uri;
use http::uri::PathAndQuery;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::net::UnixStream;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};
use tonic::Code;
use tonic::body::Body;
use tonic::client::Grpc;

use super::codec::LeanCodec;
use super::metrics::Meter;
use super::witness::{Witness, local};
use crate::model::CallError;
use crate::model::causes::with_causes;
use crate::model::csi;

/// A request, which knows its method and the type of its reply.
pub trait Call: Message + Debug + Default + 'static {
    const METHOD: &str;
    type Reply: Message + Debug + Default + 'static;
}

macro_rules! calls {
    ($($method:literal: $request:ident -> $reply:ident,)*) => {$(
        impl Call for csi::$request {
            const METHOD: &str = concat!("/csi.v1.", $method);
            type Reply = csi::$reply;
        }
    )*};
}

calls! {
    "Identity/Probe": ProbeRequest -> ProbeResponse,
    "Identity/GetPluginInfo": GetPluginInfoRequest -> GetPluginInfoResponse,
    "Identity/GetPluginCapabilities": GetPluginCapabilitiesRequest -> GetPluginCapabilitiesResponse,
    "Controller/ControllerGetCapabilities": ControllerGetCapabilitiesRequest -> ControllerGetCapabilitiesResponse,
    "Controller/CreateVolume": CreateVolumeRequest -> CreateVolumeResponse,
    "Controller/DeleteVolume": DeleteVolumeRequest -> DeleteVolumeResponse,
    "Controller/GetCapacity": GetCapacityRequest -> GetCapacityResponse,
    "Node/NodeGetInfo": NodeGetInfoRequest -> NodeGetInfoResponse,
}

#[derive(Clone)]
pub struct Channel {
    sender: http2::SendRequest<Body>,
    answers: Arc<AtomicU64>,
    pub meter: Meter,
    pub timeout: Duration,
}

impl Channel {
    /// Also returns a task that ends when the connection does. No pings are sent: Go servers hang up on them.
    pub async fn open(
        path: &Path,
        timeout: Duration,
    ) -> Result<(Self, JoinHandle<hyper::Result<()>>), String> {
        let stream = UnixStream::connect(path).await.map_err(|error| match error.kind() {
            ErrorKind::NotFound => "the socket does not exist".into(),
            ErrorKind::ConnectionRefused => "connection refused: nothing listens on the socket".into(),
            _ => format!("cannot connect: {error}"),
        })?;
        let handshake = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await;
        let (sender, connection) =
            handshake.map_err(|error| format!("cannot connect: {}", with_causes(&error)))?;
        Ok((
            Self { sender, answers: Arc::default(), meter: Meter::unnamed(), timeout },
            tokio::spawn(connection),
        ))
    }

    /// How many calls the driver has answered, with anything.
    pub fn answers(&self) -> u64 {
        self.answers.load(Ordering::Relaxed)
    }

    pub async fn call<C: Call>(&self, request: C, migrated: bool) -> Result<C::Reply, CallError> {
        tracing::trace!(method = C::METHOD, ?request, "GRPC call");
        let began = Instant::now();
        let outcome = match timeout(self.timeout, self.exchange(request)).await {
            Ok(Ok(reply)) => Ok(reply),
            // A driver that gives up at our deadline may say so with any code, while its backend works on.
            Ok(Err(error)) if began.elapsed() < self.timeout => Err(error),
            _ => Err(local(Code::DeadlineExceeded, "context deadline exceeded")),
        };
        let code = outcome.as_ref().map_or_else(CallError::code_name, |_| "OK".into());
        self.meter.record(C::METHOD, &code, migrated, began.elapsed());
        if !outcome.as_ref().is_err_and(|error| !error.from_driver) {
            self.answers.fetch_add(1, Ordering::Relaxed);
        }
        match &outcome {
            Ok(response) => tracing::trace!(method = C::METHOD, ?response, "GRPC response"),
            Err(error) => tracing::trace!(method = C::METHOD, %error, "GRPC error"),
        }
        outcome
    }

    async fn exchange<C: Call>(&self, message: C) -> Result<C::Reply, CallError> {
        let witness = Witness::default();
        let transport = tower::service_fn(|request| {
            let witness = witness.clone();
            self.sender.clone().send_request(request).map(|response| witness.observe(response))
        });
        let mut request = tonic::Request::new(message);
        request.set_timeout(self.timeout);
        let mut grpc = Grpc::with_origin(transport, Uri::from_static("http://localhost"));
        let outcome = grpc.unary(request, PathAndQuery::from_static(C::METHOD), LeanCodec::default()).await;
        witness.judge(outcome.map(tonic::Response::into_inner))
    }
}
