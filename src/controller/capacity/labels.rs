//! The labels that make an object ours. They must equal the Go sidecar's, or neither adopts the other's objects.

use crate::model::Map;

const DRIVER_NAME: &str = "csi.storage.k8s.io/drivername";
const MANAGED_BY: &str = "csi.storage.k8s.io/managed-by";
const MANAGER: &str = "external-provisioner";
const LONGEST_VALUE: usize = 63;

pub fn own(driver: &str, node: Option<&str>) -> Map {
    let manager = node.map_or_else(|| MANAGER.into(), manager_on);
    Map::from([(DRIVER_NAME.into(), driver.into()), (MANAGED_BY.into(), manager)])
}

/// The node's name stays whole for as long as anything of the manager's name fits before it.
pub fn manager_on(node: &str) -> String {
    let whole = format!("{MANAGER}-{node}");
    if whole.len() <= LONGEST_VALUE {
        return whole;
    }
    let tail = format!("-{:08x}-{node}", fnv1a(MANAGER));
    match MANAGER.get(..LONGEST_VALUE.saturating_sub(tail.len())) {
        Some("") | None => format!("{MANAGER}-{:08x}", fnv1a(&whole)),
        Some(head) => format!("{head}{tail}"),
    }
}

fn fnv1a(text: &str) -> u32 {
    text.bytes().fold(2_166_136_261, |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(16_777_619))
}
