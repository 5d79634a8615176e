//! Gets, lists and watches.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use http::Method;
use tokio::time::Instant;

use super::decode::{self, Encoding, Head};
use super::path::{add_query, api_path, scoped_path, versioned_path};
use super::request::{DEADLINE, JSON, PROTOBUF_OR_JSON, Reply, Request};
use super::split::Splitter;
use super::{Client, status};
use crate::cluster::backend::{Change, Scope};
use crate::cluster::{ApiError, ApiResult, ErrorKind};
use crate::model::{Key, Kind, Object};

/// We never hold a page, but the server does, and in JSON it is several times larger.
const PROTOBUF_PAGE: &str = "4000";
const JSON_PAGE: &str = "500";
const ITEMS_BETWEEN_YIELDS: usize = 256;
/// Spread out, so that watches that began together do not end together.
const WATCH_SECONDS: Range<u64> = 180..300;

const METADATA: &str =
    "application/vnd.kubernetes.protobuf;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
const METADATA_LIST: &str =
    "application/vnd.kubernetes.protobuf;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
const JSON_METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    /// As much as the kind's record needs, in the cheapest encoding.
    Record,
    /// The whole object, as JSON.
    Everything,
}

type Found = Option<(Encoding, Bytes)>;

impl Client {
    /// Many drivers' roles grant `list` without `get` on the kinds that the Go sidecar reads from its caches.
    pub(super) async fn read_one(&self, kind: Kind, key: &Key, detail: Detail) -> ApiResult<Found> {
        if api_path(kind, &key.namespace, Some(&key.name)).is_err() {
            return Ok(None);
        }
        let listed_only = &self.server.listed_only;
        if listed_only.borrow().contains(&kind) {
            match self.read_by_list(kind, key, detail).await {
                Err(error) if error.kind == ErrorKind::Forbidden => listed_only.borrow_mut().remove(&kind),
                outcome => return outcome,
            };
        }
        let is_cached_kind =
            matches!(kind, Kind::Claim | Kind::Pv | Kind::Node | Kind::CsiNode | Kind::Class);
        let refusal = match self.read_by_get(kind, key, detail).await {
            Err(error) if error.kind == ErrorKind::Forbidden && is_cached_kind => error,
            outcome => return outcome,
        };
        match self.read_by_list(kind, key, detail).await {
            Err(error) if error.kind == ErrorKind::Forbidden => Err(refusal),
            outcome => outcome.inspect(|_| _ = listed_only.borrow_mut().insert(kind)),
        }
    }

    /// Returns the list's resource version.
    pub(super) async fn read_all(
        &self,
        kind: Kind,
        scope: &Scope,
        detail: Detail,
        each: &mut dyn FnMut(Encoding, &[u8]),
    ) -> ApiResult<String> {
        let limit = if has_protobuf(kind) { PROTOBUF_PAGE } else { JSON_PAGE };
        let mut next_page = String::new();
        let mut count = 0_usize;
        loop {
            let query = [("limit", limit), ("continue", &next_page)];
            let mut reply =
                self.open(kind, "list", detail, |version| collection(kind, version, scope, &query)).await?;
            let mut items = Splitter::list(reply.encoding);
            while let Some(chunk) = reply.chunk().await? {
                items.push(&chunk);
                while let Some(item) = items.pop()? {
                    each(reply.encoding, &item);
                    count += 1;
                    if count.is_multiple_of(ITEMS_BETWEEN_YIELDS) {
                        tokio::task::yield_now().await;
                    }
                }
                reply.deadline = Instant::now() + DEADLINE;
            }
            let page = items.finish()?;
            if page.r#continue.is_empty() {
                return Ok(page.resource_version);
            }
            next_page = page.r#continue;
        }
    }

    pub(super) async fn follow(
        &self,
        kind: Kind,
        scope: &Scope,
        version: &mut String,
        each: &mut dyn FnMut(Change<Object>),
    ) -> ApiResult<()> {
        let seconds = fastrand::u64(WATCH_SECONDS);
        let query = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", version),
            ("timeoutSeconds", &seconds.to_string()),
        ];
        let mut reply =
            self.open(kind, "watch", Detail::Record, |api| collection(kind, api, scope, &query)).await?;
        reply.deadline = Instant::now() + Duration::from_secs(seconds) + DEADLINE;
        each(Change::Alive);
        let mut events = Splitter::watch(reply.encoding);
        while let Some(chunk) = reply.chunk().await? {
            events.push(&chunk);
            while let Some(event) = events.pop()? {
                deliver(kind, reply.encoding, event, version, each)?;
            }
        }
        events.finish().map(drop)
    }

    async fn read_by_get(&self, kind: Kind, key: &Key, detail: Detail) -> ApiResult<Found> {
        let path = |version: &str| versioned_path(kind, version, &key.namespace, Some(&key.name));
        match self.open(kind, "get", detail, path).await {
            Ok(reply) => Ok(Some((reply.encoding, decode::unwrapped(reply.encoding, reply.whole().await?)?))),
            Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn read_by_list(&self, kind: Kind, key: &Key, detail: Detail) -> ApiResult<Found> {
        let scope = Scope {
            namespace: Some(key.namespace.clone()),
            name: Some(key.name.clone()),
            labels: Vec::new(),
        };
        let mut found = None;
        let mut keep = |encoding, item: &[u8]| found = Some((encoding, Bytes::copy_from_slice(item)));
        self.read_all(kind, &scope, detail, &mut keep).await?;
        Ok(found)
    }

    /// Asks at each version of the API that we can read, until one is served.
    async fn open(
        &self,
        kind: Kind,
        verb: &'static str,
        detail: Detail,
        path: impl Fn(&str) -> ApiResult<String>,
    ) -> ApiResult<Reply> {
        let resource = kind.resource();
        let accept = accept(kind, verb, detail);
        for version in resource.versions {
            match self.send(&Request { verb, accept, ..Request::new(Method::GET, path(version)?) }).await {
                Err(error) if error.kind == ErrorKind::NotServed => {}
                outcome => return outcome,
            }
        }
        let name = format!("{}.{}", resource.plural, resource.group);
        Err(ApiError::new(
            ErrorKind::NotServed,
            format!("the API server does not serve {}", name.trim_end_matches('.')),
        ))
    }
}

fn collection(kind: Kind, version: &str, scope: &Scope, query: &[(&str, &str)]) -> ApiResult<String> {
    let mut path = scoped_path(kind, version, scope)?;
    for (key, value) in query {
        add_query(&mut path, key, value);
    }
    Ok(path)
}

fn has_protobuf(kind: Kind) -> bool {
    matches!(kind, Kind::Claim | Kind::Pv | Kind::Node | Kind::CsiNode | Kind::Attachment)
}

fn accept(kind: Kind, verb: &str, detail: Detail) -> &'static str {
    match (kind, verb) {
        _ if detail == Detail::Everything => JSON,
        (Kind::Node, "list") => METADATA_LIST,
        (Kind::Node, _) => METADATA,
        (Kind::Snapshot, "list") => JSON_METADATA_LIST,
        _ if has_protobuf(kind) => PROTOBUF_OR_JSON,
        _ => JSON,
    }
}

/// Moves `version` past the event even if its object is skipped, or the next watch would meet it again.
fn deliver(
    kind: Kind,
    encoding: Encoding,
    event: Bytes,
    version: &mut String,
    each: &mut dyn FnMut(Change<Object>),
) -> ApiResult<()> {
    let (change, bytes) = decode::watch_event(encoding, event)?;
    if change == "ERROR" {
        return Err(status::of_event(encoding, &bytes));
    }
    let head: Head = decode::either(encoding, &bytes).unwrap_or_default();
    if !head.metadata.resource_version.is_empty() {
        version.clone_from(&head.metadata.resource_version);
    }
    let change = match change.as_str() {
        "ADDED" => Change::Added,
        "MODIFIED" => Change::Modified,
        "DELETED" => Change::Deleted,
        _ => {
            each(Change::Bookmark(version.clone()));
            return Ok(());
        }
    };
    match decode::object_or_warn(kind, encoding, &bytes) {
        Some(object) => each(change(object)),
        None => {
            each(Change::Undecodable(version.clone()));
            let identity = head.into_object(kind).map(change);
            identity.into_iter().filter(|change| matches!(change, Change::Deleted(_))).for_each(each);
        }
    }
    Ok(())
}
