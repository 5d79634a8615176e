//! The sidecar's arguments, variables and account, as a workload's pod template gives them.

use http::Method;
use k8s_openapi::api::core::v1::{Container, PodSpec};
use serde_json::Value;

use crate::cli::Exit;
use crate::cli::read::Reader;
use crate::cli::report::Finding;
use crate::cluster::{ErrorKind, resource_path};
use crate::model::{Key, Map};

/// Stands for the node of a pod that is only a template.
pub const ANY_NODE: &str = "NODE";

pub struct Name {
    group: &'static str,
    plural: &'static str,
    name: String,
}

#[derive(Debug)]
pub struct Workload {
    pub key: Key,
    pub container: String,
    pub account: String,
    pub args: Vec<String>,
    pub env: Map,
    /// The whole pod as text, in which the driver's name often stands.
    pub text: String,
}

impl Name {
    pub fn parse(text: &str) -> Result<Self, Exit> {
        let (kind, name) = text.split_once('/').unwrap_or_default();
        let (group, plural) = match kind.to_lowercase().trim_end_matches(".apps") {
            "deploy" | "deployment" | "deployments" => ("apps", "deployments"),
            "sts" | "statefulset" | "statefulsets" => ("apps", "statefulsets"),
            "ds" | "daemonset" | "daemonsets" => ("apps", "daemonsets"),
            "po" | "pod" | "pods" => ("", "pods"),
            _ => {
                let forms = "deploy/NAME, sts/NAME, ds/NAME or pod/NAME";
                return Err(Exit::usage(format!("--from takes {forms}, not {text:?}")));
            }
        };
        Ok(Self { group, plural, name: name.into() })
    }
}

impl Workload {
    pub async fn read(
        reader: &Reader,
        Name { group, plural, name }: &Name,
        namespace: &str,
        container: Option<&str>,
    ) -> Result<Self, Box<Finding>> {
        let what = format!("{plural}/{name} in the namespace {namespace}");
        let path = resource_path(group, "v1", plural, namespace, Some(name));
        let object: Value = reader.json(Method::GET, path, None).await.map_err(|error| match error.kind {
            ErrorKind::NotFound => Finding::unknown("workload", "NotFound", format!("there is no {what}")),
            _ => Finding::unread("workload", &what, &error),
        })?;
        let pod = object.pointer("/spec/template/spec").unwrap_or(&object["spec"]);
        let unclear = |why| Box::new(Finding::unknown("workload", "FlagsUnknown", format!("{what}: {why}")));
        Self::of(Key::new(namespace, name), pod, container).map_err(unclear)
    }

    pub fn has_flag(&self, flag: &str) -> bool {
        self.args.iter().any(|word| word.split('=').next() == Some(flag))
    }

    fn of(key: Key, pod: &Value, wanted: Option<&str>) -> Result<Self, String> {
        let spec: PodSpec = serde_json::from_value(pod.clone()).map_err(|error| error.to_string())?;
        let container = sidecar_in(&spec, wanted)?;
        let account = spec.service_account_name.clone().filter(|name| !name.is_empty());
        let mut env = Map::new();
        for variable in container.env.iter().flatten() {
            let field =
                variable.value_from.as_ref().map(|from| from.field_ref.as_ref().map(|it| &*it.field_path));
            let value = match field {
                None => expand(variable.value.as_deref().unwrap_or_default(), &env),
                Some(Some("metadata.namespace")) => key.namespace.clone(),
                Some(Some("metadata.name")) => key.name.clone(),
                Some(Some("spec.nodeName")) => spec.node_name.clone().unwrap_or_else(|| ANY_NODE.into()),
                Some(_) => format!("$({})", variable.name),
            };
            env.insert(variable.name.clone(), value);
        }
        let mut command = container.command.iter().flatten();
        if command.next().is_some_and(|program| program.ends_with("sh")) {
            return Err(
                "a shell starts the sidecar, and this image has none; run /csi-provisioner itself".into()
            );
        }
        let args = command.chain(container.args.iter().flatten()).map(|word| expand(word, &env)).collect();
        // In the pod, the account's token would tell the namespace.
        env.entry("POD_NAMESPACE".into()).or_insert_with(|| key.namespace.clone());
        let account = account.unwrap_or_else(|| "default".into());
        Ok(Self { key, container: container.name.clone(), account, args, env, text: pod.to_string() })
    }
}

fn sidecar_in<'a>(pod: &'a PodSpec, wanted: Option<&str>) -> Result<&'a Container, String> {
    let all = || pod.containers.iter().chain(pod.init_containers.iter().flatten());
    let only = |fits: &dyn Fn(&Container) -> bool| match all().filter(|each| fits(each)).collect::<Vec<_>>()[..]
    {
        [only] => Some(only),
        _ => None,
    };
    let image = |each: &Container| each.image.as_ref().is_some_and(|image| image.contains("-provisioner"));
    let found = match wanted {
        Some(name) => only(&|each| each.name == name),
        None => only(&image)
            .or_else(|| only(&|each| each.name.contains("provisioner")))
            .or_else(|| only(&|_| true)),
    };
    let names: Vec<&str> = all().map(|each| each.name.as_str()).collect();
    found.ok_or_else(|| format!("name the sidecar's container with -c, one of {}", names.join(", ")))
}

/// As the kubelet does: `$(NAME)` is replaced if it is known, and `$$` is `$`.
fn expand(text: &str, env: &Map) -> String {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once('$') {
        let reference = after.strip_prefix('(').and_then(|inner| inner.split_once(')'));
        let known = reference.and_then(|(name, after)| Some((env.get(name)?.as_str(), after)));
        let (value, after) = known.unwrap_or(("$", after.strip_prefix('$').unwrap_or(after)));
        expanded.extend([before, value]);
        rest = after;
    }
    expanded + rest
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn variables_are_expanded_as_by_the_kubelet() {
        let env = Map::from([("A".into(), "$(B)".into()), ("B".into(), "b".into())]);
        assert_eq!(expand("$(A)/$(B) $$(B) $(C) $B $(", &env), "$(B)/b $(B) $(C) $B $(");
    }

    #[test]
    fn the_sidecar_is_told_from_the_other_containers_or_asked_for() {
        let pod = |image: &str| json!({"containers": [{"name": "a", "image": "driver"}, {"name": "b", "image": image}]});
        let read =
            |image, wanted| Workload::of(Key::new("ns", "w"), &pod(image), wanted).map(|it| it.container);
        assert_eq!(read("example.org/csi-provisioner:v6", None).unwrap(), "b");
        assert_eq!(read("mirror/1234", Some("b")).unwrap(), "b");
        assert!(read("mirror/1234", None).unwrap_err().ends_with("one of a, b"));
    }
}
