//! The kinds that only diagnosis reads, and how they are fetched.

use http::Method;
use k8s_openapi::api::core::v1 as core;
pub use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::{ListableResource, Resource};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Reader;
use crate::cluster::{ApiResult, ErrorKind, resource_path};
use crate::model::{Key, or_default};

#[derive(Deserialize)]
#[serde(bound = "T: DeserializeOwned")]
struct List<T> {
    #[serde(default, deserialize_with = "or_default")]
    items: Vec<T>,
}

/// An event, as far as it is quoted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Event {
    pub about_uid: String,
    pub is_warning: bool,
    pub reason: String,
    pub message: String,
    /// When it last happened, in Unix seconds.
    pub at: i64,
}

impl Reader {
    pub async fn object<T: Resource + DeserializeOwned>(&self, key: &Key) -> ApiResult<Option<T>> {
        let path = resource_path(T::GROUP, T::VERSION, T::URL_PATH_SEGMENT, &key.namespace, Some(&key.name));
        match self.json(Method::GET, path, None).await {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
            other => other,
        }
    }

    /// An empty namespace is all of them. `fields` is a field selector.
    pub async fn objects<T>(&self, namespace: &str, fields: &str) -> ApiResult<Vec<T>>
    where
        T: ListableResource + DeserializeOwned,
    {
        let query =
            form_urlencoded::Serializer::new(String::new()).append_pair("fieldSelector", fields).finish();
        let path = resource_path(T::GROUP, T::VERSION, T::URL_PATH_SEGMENT, namespace, None);
        let list: List<T> = self.json(Method::GET, path.map(|path| format!("{path}?{query}")), None).await?;
        Ok(list.items)
    }

    /// Oldest first.
    pub async fn events(&self, namespace: &str, fields: &str) -> ApiResult<Vec<Event>> {
        let mut events: Vec<Event> =
            self.objects(namespace, fields).await?.into_iter().map(abridge).collect();
        events.sort_by_key(|event| event.at);
        Ok(events)
    }
}

fn abridge(event: core::Event) -> Event {
    let times = [
        event.series.and_then(|series| series.last_observed_time).map(|time| time.0),
        event.last_timestamp.map(|time| time.0),
        event.event_time.map(|time| time.0),
        event.metadata.creation_timestamp.map(|time| time.0),
    ];
    Event {
        about_uid: event.involved_object.uid.unwrap_or_default(),
        is_warning: event.type_.as_deref() == Some("Warning"),
        reason: event.reason.unwrap_or_default(),
        message: event.message.unwrap_or_default(),
        at: times.into_iter().flatten().next().map_or(0, |time| time.as_second()),
    }
}
