//! A drop-in replacement for the Kubernetes CSI external-provisioner sidecar.

mod causes;
mod cli;
mod cluster;
mod config;
mod driver;
mod model;
mod observe;
mod plan;

fn main() {}
