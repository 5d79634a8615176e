//! Where the API server is and who we are to it: from kubeconfigs, `--master` or the pod.

use std::path::PathBuf;

use http::Uri;
use kube::Config;
use kube::config::{Cluster, KubeConfigOptions, Kubeconfig, KubeconfigError};

use crate::model::config::ApiAccess;
use crate::runtime::with_causes;

/// The result's `proxy_url` is the kubeconfig's alone, never the environment's.
pub async fn load(access: &ApiAccess) -> Result<Config, String> {
    let mut kubeconfig = merge(&access.kubeconfigs)?;
    let context =
        access.context.clone().or(kubeconfig.current_context.clone()).filter(|name| !name.is_empty());
    let Some(context) = context else {
        return match &access.master {
            Some(master) => Ok(Config::new(server_url(master, false)?)),
            None if access.kubeconfigs.is_empty() => in_cluster(),
            None => Err("the kubeconfig has no current-context".into()),
        };
    };

    let cluster = cluster_of(&mut kubeconfig, &context)?;
    let has_tls = cluster.certificate_authority.is_some()
        || cluster.certificate_authority_data.is_some()
        || cluster.insecure_skip_tls_verify == Some(true);
    let server = access.master.as_ref().or(cluster.server.as_ref());
    let server = server.ok_or_else(|| format!("the cluster of context {context:?} has no server"))?;
    cluster.server = Some(server_url(server, has_tls)?.to_string());
    let has_proxy = cluster.proxy_url.as_ref().is_some_and(|url| !url.is_empty());

    let options = KubeConfigOptions { context: Some(context), ..KubeConfigOptions::default() };
    let mut config =
        Config::from_custom_kubeconfig(kubeconfig, &options).await.map_err(|error| describe(&error))?;
    config.proxy_url = config.proxy_url.filter(|_| has_proxy);
    Ok(config)
}

fn in_cluster() -> Result<Config, String> {
    Config::incluster().map_err(|error| {
        format!(
            "no --kubeconfig or --master is given, and this is not a pod with a token: {}",
            with_causes(&error)
        )
    })
}

fn merge(paths: &[PathBuf]) -> Result<Kubeconfig, String> {
    paths.iter().try_fold(Kubeconfig::default(), |merged, path| {
        Kubeconfig::read_from(path)
            .and_then(|next| merged.merge(next))
            .map_err(|error| format!("kubeconfig {}: {}", path.display(), describe(&error)))
    })
}

fn cluster_of<'a>(kubeconfig: &'a mut Kubeconfig, context: &str) -> Result<&'a mut Cluster, String> {
    let found =
        kubeconfig.contexts.iter().find(|each| each.name == context).and_then(|each| each.context.as_ref());
    let name = &found.ok_or_else(|| format!("the kubeconfig has no context {context:?}"))?.cluster;
    let cluster = kubeconfig.clusters.iter_mut().find(|each| each.name == *name);
    cluster
        .and_then(|each| each.cluster.as_mut())
        .ok_or_else(|| format!("the kubeconfig has no cluster {name:?}"))
}

/// A bare `host:port` is HTTPS if there are TLS settings for it, as with kubectl.
fn server_url(text: &str, has_tls: bool) -> Result<Uri, String> {
    let scheme = match (text.contains("://"), has_tls) {
        (true, _) => "",
        (false, true) => "https://",
        (false, false) => "http://",
    };
    let url: Uri =
        format!("{scheme}{text}").parse().map_err(|error| format!("the API server's URL: {error}"))?;
    let authority = url.authority().map_or("", |authority| authority.as_str());
    let host = url.host().unwrap_or_default();
    if authority.contains('@') {
        Err("the API server's URL must not hold a user name or password".into())
    } else if !matches!(url.scheme_str(), Some("http" | "https")) || host.is_empty() {
        Err(format!("the API server's URL must be https://HOST or http://HOST, not {text:?}"))
    } else if authority != host && url.port().is_none() {
        Err(format!("the API server's URL {text:?} has an invalid port"))
    } else {
        Ok(url)
    }
}

/// The YAML parser quotes the lines around a mistake, and those may hold a token or a key.
fn describe(error: &KubeconfigError) -> String {
    match error {
        KubeconfigError::Parse(error) => match error.location() {
            Some(at) => format!("not a valid kubeconfig at line {}, column {}", at.line(), at.column()),
            None => "not a valid kubeconfig".into(),
        },
        KubeconfigError::ReadConfig(error, _) => error.to_string(),
        other => other.to_string(),
    }
}
