//! The controllers. Each reads, asks `plan`, and acts. They share `context` and `cache`, and never use each other.

pub mod cache;
pub mod capacity;
pub mod claim;
pub mod context;
pub mod volume;
