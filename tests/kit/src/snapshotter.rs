//! Takes a snapshot with any driver, as the snapshotter sidecar would.

use std::path::Path;

use bytes::{BufMut, Bytes};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::net::UnixStream;

use crate::csi::{CreateSnapshotRequest, CreateSnapshotResponse, Snapshot};
use crate::runtime::{block_on, spawn};

/// A gRPC message starts with a flag for compression and its length.
const PREFIX: usize = 5;

pub fn take_snapshot(socket: &Path, name: &str, volume_id: &str) -> Snapshot {
    let message =
        CreateSnapshotRequest { name: name.into(), source_volume_id: volume_id.into() }.encode_to_vec();
    let mut frame = vec![0];
    frame.put_u32(message.len().try_into().expect("a short message"));
    frame.extend(message);
    let request = http::Request::post("http://localhost/csi.v1.Controller/CreateSnapshot")
        .header("content-type", "application/grpc")
        .body(Full::new(Bytes::from(frame)))
        .expect("a valid request");
    let (head, body) = block_on(async {
        let stream = TokioIo::new(UnixStream::connect(socket).await.expect("the driver's socket"));
        let (mut sender, connection) =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await.expect("HTTP/2");
        spawn(connection);
        let (head, body) = sender.send_request(request).await.expect("a reply").into_parts();
        (head, body.collect().await.expect("a whole reply").to_bytes())
    });
    let reply = body.get(PREFIX..).and_then(|message| CreateSnapshotResponse::decode(message).ok()?.snapshot);
    reply.unwrap_or_else(|| panic!("CreateSnapshot failed: {:?}", head.headers))
}
