//! Secret values, which no formatter can print.

use std::fmt;

use super::meta::Map;

/// The decoded `data` of a Secret.
#[derive(Clone, Default, PartialEq)]
pub struct Secret(Map);

impl Secret {
    pub fn new(values: Map) -> Self {
        Self(values)
    }

    /// Only for a request to the driver.
    pub fn expose(&self) -> Map {
        self.0.clone()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "Secret({} hidden values)", self.0.len())
    }
}
