//! What a refusal by the API server means.

use bytes::Bytes;
use http::{Method, StatusCode};
use prost::Message;
use serde::Deserialize;

use super::decode::{self, Encoding};
use crate::cluster::{ApiError, ErrorKind};
use crate::model::or_default;

#[derive(Message, Deserialize)]
#[prost(prost_path = "crate::model::lenient")]
#[serde(default)]
struct Status {
    #[prost(string, tag = "3")]
    message: String,
    #[prost(string, tag = "4")]
    reason: String,
    #[prost(message, required, tag = "5")]
    #[serde(deserialize_with = "or_default")]
    details: Details,
    #[prost(uint32, tag = "6")]
    code: u32,
}

#[derive(Message, Deserialize)]
#[prost(prost_path = "crate::model::lenient")]
#[serde(default)]
struct Details {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, repeated, tag = "4")]
    #[serde(deserialize_with = "or_default")]
    causes: Vec<Cause>,
}

#[derive(Message, Deserialize)]
#[prost(prost_path = "crate::model::lenient")]
#[serde(default)]
struct Cause {
    #[prost(string, tag = "1")]
    reason: String,
    #[prost(string, tag = "3")]
    field: String,
}

/// The body may be anything, as when a load balancer answers.
pub fn of_reply(code: StatusCode, encoding: Encoding, body: Bytes, method: &Method, path: &str) -> ApiError {
    let status = decode::unwrapped(encoding, body).and_then(|bytes| decode::either(encoding, &bytes));
    let mut status: Status = status.unwrap_or_default();
    let is_gateways = std::mem::replace(&mut status.code, code.as_u16().into()) == 0;
    if is_gateways && code == StatusCode::CONFLICT && method == Method::POST {
        status.reason = "AlreadyExists".into();
    }
    let path = path.split('?').next().unwrap_or_default();
    match status.error_kind() {
        ErrorKind::NotServed => {
            ApiError::new(ErrorKind::NotServed, format!("the API server does not serve {path}"))
        }
        kind if status.message.is_empty() => {
            ApiError::new(kind, format!("the API server answered {code} for {path}"))
        }
        kind => ApiError::new(kind, status.message),
    }
}

/// The object of a watch event of type ERROR.
pub fn of_event(encoding: Encoding, object: &[u8]) -> ApiError {
    decode::either(encoding, object)
        .map_or_else(|error| error, |status: Status| ApiError::new(status.error_kind(), status.message))
}

impl Status {
    fn error_kind(&self) -> ErrorKind {
        let causes = || self.details.causes.iter();
        match self.code {
            403 => ErrorKind::Forbidden,
            // Only a server that looked for the object names it. No other 404 shows that it is gone.
            404 if self.details.name.is_empty() => ErrorKind::NotServed,
            404 => ErrorKind::NotFound,
            409 if self.reason == "AlreadyExists" => ErrorKind::AlreadyExists,
            409 => ErrorKind::Conflict,
            410 => ErrorKind::Expired,
            // A patch that names the UID of an earlier object is taken for a try at changing it.
            422 if causes().any(|cause| cause.field == "metadata.uid") => ErrorKind::Conflict,
            504 if causes().any(|cause| cause.reason == "ResourceVersionTooLarge") => ErrorKind::Expired,
            401 | 407 | 408 | 421 | 425 | 429 | 499 => ErrorKind::Unavailable,
            400..500 => ErrorKind::Invalid,
            _ => ErrorKind::Unavailable,
        }
    }
}
