//! The kubectl commands that several fixes offer.

use super::words::quoted;
use crate::model::{Claim, Key};

/// An object as kubectl's arguments.
pub fn object(kind: &str, Key { namespace, name }: &Key) -> String {
    match namespace.as_str() {
        "" => format!("{kind} {}", quoted(name)),
        _ => format!("{kind} {} -n {}", quoted(name), quoted(namespace)),
    }
}

pub fn describe(kind: &str, key: &Key) -> String {
    format!("kubectl describe {}", object(kind, key))
}

pub fn describe_claim(claim: &Claim) -> String {
    describe("pvc", &claim.metadata.key())
}

pub fn list_pods(namespace: &str) -> String {
    format!("kubectl get pods -n {} -o wide", quoted(namespace))
}
