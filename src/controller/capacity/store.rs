//! Writes capacity objects, at whichever version of the API the server has.

use std::cell::Cell;

use http::Method;
use serde_json::{Value, json};

use super::object::Published;
use crate::cluster::{ApiError, ApiResult, Client, ErrorKind, resource_path};
use crate::model::{Kind, StorageCapacity};

pub struct Store<'a> {
    client: &'a Client,
    namespace: &'a str,
    /// The version that was last served. It is tried first, since every try counts against the rate limit.
    served: Cell<Option<&'static str>>,
}

impl<'a> Store<'a> {
    pub fn new(client: &'a Client, namespace: &'a str) -> Self {
        Self { client, namespace, served: Cell::new(None) }
    }

    /// Creates the object if it has no name, else updates it. Returns it as stored.
    pub async fn put(&self, object: &StorageCapacity) -> ApiResult<StorageCapacity> {
        let name = object.metadata.name.as_deref();
        let method = if name.is_some() { Method::PUT } else { Method::POST };
        // The server takes the kind and the version from the path.
        let stored = self.send(method, name, &json!(object)).await?;
        serde_json::from_value(stored)
            .map_err(|_| ApiError::new(ErrorKind::Invalid, "cannot decode what the API server sent"))
    }

    /// An object that is gone already, or replaced by a namesake, counts as deleted.
    pub async fn delete(&self, object: &Published) -> ApiResult<()> {
        let options = json!({"preconditions": {"uid": object.uid}});
        match self.send(Method::DELETE, Some(&object.name), &options).await {
            Err(error) if !matches!(error.kind, ErrorKind::NotFound | ErrorKind::Conflict) => Err(error),
            _ => Ok(()),
        }
    }

    async fn send(&self, method: Method, name: Option<&str>, body: &Value) -> ApiResult<Value> {
        let (resource, served) = (Kind::StorageCapacity.resource(), self.served.get());
        let others = resource.versions.iter().copied().filter(|version| Some(*version) != served);
        for version in served.into_iter().chain(others) {
            let path = resource_path(resource.group, version, resource.plural, self.namespace, name)?;
            match self.client.json(method.clone(), &path, Some(body)).await {
                Err(error) if error.kind == ErrorKind::NotServed => {}
                outcome => return outcome.inspect(|_| self.served.set(Some(version))),
            }
        }
        Err(ApiError::new(ErrorKind::NotServed, format!("the API server does not serve {}", resource.plural)))
    }
}
