//! A class's parameters: which are the sidecar's, and which go to the driver.

use super::secrets;
use crate::model::Map;

const RESERVED_PREFIX: &str = "csi.storage.k8s.io/";
pub const FSTYPE: &str = "csi.storage.k8s.io/fstype";

pub fn for_driver(parameters: &Map) -> Result<Map, String> {
    let mut passed = Map::new();
    for (key, value) in parameters {
        if !key.starts_with(RESERVED_PREFIX) {
            passed.insert(key.clone(), value.clone());
        } else if key != FSTYPE && !secrets::is_parameter(key) {
            return Err(format!(
                "found unknown parameter key {key:?} with reserved namespace {RESERVED_PREFIX}: a class may use \
                 only fstype and the secret keys there; recreate the class with the key corrected or removed"
            ));
        }
    }
    Ok(passed)
}

pub fn fstype(parameters: &Map, default: &str) -> Result<String, String> {
    let mut given = parameters.iter().filter(|(key, _)| *key == FSTYPE || key.eq_ignore_ascii_case("fstype"));
    match (given.next(), given.next()) {
        (Some((one, _)), Some((other, _))) => Err(format!(
            "fstype specified in parameters with both {other:?} and {one:?} keys; recreate the class with \
             {FSTYPE} alone"
        )),
        (Some((_, value)), None) if !value.is_empty() => Ok(value.clone()),
        _ => Ok(default.into()),
    }
}
