//! The messages of `proto/csi.proto`.

#![allow(dead_code, clippy::all, reason = "generated, with messages that only the test driver uses")]

include!(concat!(env!("OUT_DIR"), "/csi.v1.rs"));
