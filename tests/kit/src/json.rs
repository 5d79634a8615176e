//! Short ways to read and edit Kubernetes objects as JSON.

use serde_json::Value;

pub trait Json {
    /// The string here, or `""` for anything else.
    fn text(&self) -> &str;
    /// The array here, or no items for anything else.
    fn items(&self) -> &[Value];
    fn name(&self) -> &str;
    fn uid(&self) -> &str;
    fn phase(&self) -> &str;
    fn annotation(&self, key: &str) -> Option<&str>;
    fn finalizers(&self) -> Vec<&str>;
    /// Applies a JSON merge patch: objects merge, `null` removes, all else replaces.
    fn merge(&mut self, patch: Value);
}

impl Json for Value {
    fn text(&self) -> &str {
        self.as_str().unwrap_or_default()
    }

    fn items(&self) -> &[Value] {
        self.as_array().map_or(&[], Vec::as_slice)
    }

    fn name(&self) -> &str {
        self["metadata"]["name"].text()
    }

    fn uid(&self) -> &str {
        self["metadata"]["uid"].text()
    }

    fn phase(&self) -> &str {
        self["status"]["phase"].text()
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self["metadata"]["annotations"][key].as_str()
    }

    fn finalizers(&self) -> Vec<&str> {
        self["metadata"]["finalizers"].items().iter().map(Json::text).collect()
    }

    fn merge(&mut self, patch: Value) {
        match (self, patch) {
            (Value::Object(fields), Value::Object(changes)) => {
                for (key, change) in changes {
                    if change.is_null() {
                        fields.remove(&key);
                    } else {
                        fields.entry(key).or_insert(Value::Null).merge(change);
                    }
                }
            }
            (target, patch) => *target = patch,
        }
    }
}
