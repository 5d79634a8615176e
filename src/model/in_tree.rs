//! The PV sources of the in-tree plugins that CSI drivers have replaced.

use serde::{Deserialize, Serialize};

use super::meta::is_default;

#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
#[prost(prost_path = "crate::model::lenient")]
#[serde(default, rename_all = "camelCase")]
pub struct GceDisk {
    #[prost(string, tag = "1")]
    #[serde(skip_serializing_if = "is_default")]
    pub pd_name: String,
    #[prost(string, tag = "2")]
    #[serde(skip_serializing_if = "is_default")]
    pub fs_type: String,
    #[prost(int32, tag = "3")]
    #[serde(skip_serializing_if = "is_default")]
    pub partition: i32,
    #[prost(bool, tag = "4")]
    #[serde(skip_serializing_if = "is_default")]
    pub read_only: bool,
}

#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
#[prost(prost_path = "crate::model::lenient")]
#[serde(default, rename_all = "camelCase")]
pub struct AwsDisk {
    #[prost(string, tag = "1")]
    #[serde(rename = "volumeID", skip_serializing_if = "is_default")]
    pub volume_id: String,
    #[prost(string, tag = "2")]
    #[serde(skip_serializing_if = "is_default")]
    pub fs_type: String,
    #[prost(int32, tag = "3")]
    #[serde(skip_serializing_if = "is_default")]
    pub partition: i32,
    #[prost(bool, tag = "4")]
    #[serde(skip_serializing_if = "is_default")]
    pub read_only: bool,
}

/// Cinder's and Portworx's sources have the same shape.
#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
#[prost(prost_path = "crate::model::lenient")]
#[serde(default, rename_all = "camelCase")]
pub struct PlainDisk {
    #[prost(string, tag = "1")]
    #[serde(rename = "volumeID", skip_serializing_if = "is_default")]
    pub volume_id: String,
    #[prost(string, tag = "2")]
    #[serde(skip_serializing_if = "is_default")]
    pub fs_type: String,
    #[prost(bool, tag = "3")]
    #[serde(skip_serializing_if = "is_default")]
    pub read_only: bool,
}

#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
#[prost(prost_path = "crate::model::lenient")]
#[serde(default, rename_all = "camelCase")]
pub struct AzureFile {
    #[prost(string, tag = "1")]
    #[serde(skip_serializing_if = "is_default")]
    pub secret_name: String,
    #[prost(string, tag = "2")]
    #[serde(skip_serializing_if = "is_default")]
    pub share_name: String,
    #[prost(bool, tag = "3")]
    #[serde(skip_serializing_if = "is_default")]
    pub read_only: bool,
    #[prost(string, optional, tag = "4")]
    #[serde(skip_serializing_if = "is_default")]
    pub secret_namespace: Option<String>,
}

#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
#[prost(prost_path = "crate::model::lenient")]
#[serde(default, rename_all = "camelCase")]
pub struct VsphereDisk {
    #[prost(string, tag = "1")]
    #[serde(skip_serializing_if = "is_default")]
    pub volume_path: String,
    #[prost(string, tag = "2")]
    #[serde(skip_serializing_if = "is_default")]
    pub fs_type: String,
}

#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
#[prost(prost_path = "crate::model::lenient")]
#[serde(default, rename_all = "camelCase")]
pub struct AzureDisk {
    #[prost(string, tag = "1")]
    #[serde(skip_serializing_if = "is_default")]
    pub disk_name: String,
    #[prost(string, tag = "2")]
    #[serde(rename = "diskURI", skip_serializing_if = "is_default")]
    pub disk_uri: String,
    #[prost(string, optional, tag = "3")]
    #[serde(skip_serializing_if = "is_default")]
    pub caching_mode: Option<String>,
    #[prost(string, optional, tag = "4")]
    #[serde(skip_serializing_if = "is_default")]
    pub fs_type: Option<String>,
    #[prost(bool, optional, tag = "5")]
    #[serde(skip_serializing_if = "is_default")]
    pub read_only: Option<bool>,
    #[prost(string, optional, tag = "6")]
    #[serde(skip_serializing_if = "is_default")]
    pub kind: Option<String>,
}
