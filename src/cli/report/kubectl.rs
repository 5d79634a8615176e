//! The kubectl commands that several fixes offer.

use serde_json::json;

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

/// A class cannot be changed, only replaced. Its parameters pass through the pipe, and are never printed.
pub fn respell(class: &str, provisioner: &str) -> String {
    let (class, patch) = (quoted(class), quoted(&json!({"provisioner": provisioner}).to_string()));
    format!(
        "kubectl patch storageclass {class} --dry-run=client -o yaml \\\n  -p {patch} |\n  kubectl replace --force -f -"
    )
}
