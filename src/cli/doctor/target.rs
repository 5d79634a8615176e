//! Gathers what `doctor` needs, and puts the checks in the order in which their faults should be fixed.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::OptionFuture;
use http::Method;
use k8s_openapi::jiff::Timestamp;
use serde_json::Value;
use tokio::time::timeout;

use super::account::Account;
use super::workload::{ANY_NODE, Workload};
use super::{binding, changes, checks, permissions};
use crate::cli::read::Reader;
use crate::cli::read::drivers::Drivers;
use crate::cli::read::leases;
use crate::cli::read::sidecar::SidecarLeases;
use crate::cli::report::words::count;
use crate::cli::report::{Finding, Report, Status};
use crate::cluster::election::holder;
use crate::cluster::lease_names::LeaseScope;
use crate::cluster::{ApiResult, ErrorKind, Scope, status};
use crate::driver::Endpoint;
use crate::model::Capabilities;
use crate::model::config::Config;
use crate::model::{Class, Key, Lease};
use crate::sidecar::process::{hostname, socket};

/// The permissions depend on the driver's answer, and need the rest of the time.
const HANDSHAKE: Duration = Duration::from_secs(4);

pub struct Target {
    pub config: Config,
    /// Where the flags came from, in words.
    pub origin: &'static str,
    /// With `--from`.
    pub workload: Option<Workload>,
    /// With `--driver`.
    pub driver: Option<String>,
}

/// What can be read before the driver's name is known.
struct ClusterState {
    now: Timestamp,
    version: String,
    account: Result<Account, String>,
    classes: ApiResult<Vec<Class>>,
    drivers: Drivers,
    leases: ApiResult<Vec<Lease>>,
}

impl ClusterState {
    /// What the driver told a sidecar of ours that runs there. Any node's stands for a DaemonSet.
    fn published_capabilities(&self, owner: &LeaseScope) -> Option<Capabilities> {
        let leases = self.leases.as_deref().ok()?;
        let is_meant = |other: &LeaseScope| {
            other == owner || other.driver == owner.driver && owner.node.as_deref() == Some(ANY_NODE)
        };
        let meant = leases.iter().filter_map(status::Status::read).find(|each| is_meant(&each.owner))?;
        Some(SidecarLeases::of(leases, self.now, meant.owner).settings()?.capabilities)
    }
}

impl Target {
    pub async fn examine(&self, reader: Result<Reader, Box<Report>>) -> Report {
        let cluster = async {
            let reader = reader.map_err(|report| Finding::unknown("api", report.reason, report.message))?;
            let cluster = self.read_cluster(&reader).await;
            Ok((cluster.map_err(|error| Finding::unknown("api", "ApiUnavailable", error.message))?, reader))
        };
        let handshake = OptionFuture::from(self.workload.is_none().then(|| self.handshake()));
        let (cluster, handshake): (Result<_, Finding>, _) = tokio::join!(cluster, handshake);

        let mut evidence = checks::flags(&self.config, self.origin, self.workload.as_ref());
        evidence.push(checks::driver(&self.config, handshake.as_ref()));
        let mut owner = None;
        match cluster {
            Ok((cluster, reader)) => {
                let mut capabilities = handshake.and_then(Result::ok);
                let name =
                    capabilities.as_ref().map(|it| it.name.clone()).or_else(|| self.guess_driver(&cluster));
                owner =
                    name.map(|driver| LeaseScope { driver, node: self.config.node_name().map(Into::into) });
                if capabilities.is_none() {
                    capabilities = owner.as_ref().and_then(|owner| cluster.published_capabilities(owner));
                    evidence.extend(capabilities.as_ref().and_then(checks::provisions));
                }
                evidence.extend(
                    self.check_cluster(&reader, cluster, owner.as_ref(), capabilities.as_ref()).await,
                );
            }
            Err(finding) => {
                let reason = finding.reason;
                let skip = |check| Finding::skip(check, reason, "needs the API server");
                evidence.push(finding);
                evidence.extend(["rights", "lease", "journal", "classes", "nodes"].map(skip));
            }
        }
        let otherwise = all_clear(&evidence);
        let mut report = Report::of(evidence, otherwise);
        let is_swapped =
            report.evidence.iter().any(|each| each.check == "sidecar" && each.status != Status::Skip);
        if let Some(workload) = self.workload.as_ref().filter(|_| !is_swapped) {
            changes::add_to(&mut report, &self.config, workload, owner.as_ref());
        }
        report
    }

    async fn handshake(&self) -> Result<Capabilities, String> {
        let path = self.config.socket.display();
        let silence = |_| Err(format!("CSI driver at {path}: no answer within {HANDSHAKE:?}"));
        let connection = timeout(HANDSHAKE, socket(&self.config).connect()).await.unwrap_or_else(silence)?;
        Ok(connection.capabilities().clone())
    }

    async fn read_cluster(&self, reader: &Reader) -> ApiResult<ClusterState> {
        let version: Value = reader.json(Method::GET, Ok("/version".into()), None).await?;
        let (all, now) = (Scope::default(), Timestamp::now());
        let (account, classes, drivers, leases) = tokio::join!(
            self.account(reader),
            reader.list(&all, |_| true),
            Drivers::read(reader),
            reader.objects(&self.config.lease_namespace, ""),
        );
        let version = version["gitVersion"].as_str().unwrap_or_default().to_owned();
        Ok(ClusterState { now, version, account, classes, drivers, leases })
    }

    async fn account(&self, reader: &Reader) -> Result<Account, String> {
        match &self.workload {
            Some(workload)
                if self.config.api.kubeconfigs.is_empty() && !workload.has_flag("--kubeconfig") =>
            {
                Ok(Account::Service(Key::new(&workload.key.namespace, &workload.account)))
            }
            Some(_) => Err("the sidecar has a kubeconfig of its own".into()),
            None => Account::own(reader).await.map_err(|error| error.message),
        }
    }

    fn guess_driver(&self, cluster: &ClusterState) -> Option<String> {
        let (host, text) =
            self.workload.as_ref().map_or((hostname(), ""), |it| (it.key.name.clone(), &it.text));
        let mut names = cluster.drivers.names();
        names.extend(cluster.classes.iter().flatten().map(|class| class.provisioner.as_str()));
        let leases = cluster.leases.as_deref().unwrap_or_default();
        self.driver.clone().or_else(|| guess_driver(names, leases, cluster.now, &host, text))
    }

    async fn check_cluster(
        &self,
        reader: &Reader,
        cluster: ClusterState,
        owner: Option<&LeaseScope>,
        capabilities: Option<&Capabilities>,
    ) -> Vec<Finding> {
        let (config, ClusterState { now, version, account, classes, drivers, leases }) =
            (&self.config, cluster);
        let who = account.as_ref().map_or_else(|why| format!("an unknown user ({why})"), Account::user);
        let message = format!("Kubernetes {version} at {}; the sidecar is {who}", reader.client.server());
        let mut evidence = vec![Finding::ok("api", "ApiReachable", message)];

        let wanted = permissions::wanted(
            config,
            owner,
            capabilities,
            &drivers,
            classes.as_deref().unwrap_or_default(),
        );
        let lacks = match (&self.workload, &account) {
            (None, _) => permissions::lacking(reader, wanted, None).await,
            (Some(_), Ok(account)) => permissions::lacking(reader, wanted, Some(account)).await,
            (Some(_), Err(why)) => {
                Err(Finding::unknown("rights", "AccountUnknown", format!("{why}; run doctor in its pod")))
            }
        };
        match &lacks {
            Ok(lacks) => evidence.extend(permissions::findings(config, lacks, account.as_ref().ok(), owner)),
            Err(finding) => evidence.push(finding.clone()),
        }
        evidence.extend(permissions::unchecked(
            config,
            owner,
            capabilities,
            classes.as_deref().unwrap_or_default(),
        ));
        let lacks = lacks.unwrap_or_default();
        if let Some(account) = account.as_ref().ok().filter(|_| permissions::lost_cluster_role(&lacks)) {
            evidence.extend(binding::check(reader, account).await);
        }

        let Some(owner) = owner else {
            let skip =
                |check| Finding::skip(check, "DriverUnknown", "needs the driver's name; give --driver");
            evidence.extend(["lease", "journal", "classes", "nodes"].map(skip));
            return evidence;
        };
        match self.own_leases(reader, leases, owner).await {
            _ if owner.node.as_deref() == Some(ANY_NODE) => {
                let skip =
                    |check| Finding::skip(check, "NodeUnknown", "each node has its own; use --from=pod/NAME");
                evidence.extend(["lease", "journal"].map(skip));
            }
            Ok(leases) => {
                let mut sidecar = SidecarLeases::of(&leases, now, owner.clone()).with_pod(reader).await;
                if lacks.iter().any(|need| need.feature.is_none()) {
                    sidecar.status.iter_mut().for_each(permissions::avoid_repeating);
                }
                evidence.extend(checks::lease(config, &sidecar));
                evidence.push(checks::journal(
                    config,
                    owner,
                    &leases,
                    permissions::lost_journal(&lacks, owner),
                ));
            }
            Err(error) => {
                let what = format!("Leases in {}", config.lease_namespace);
                evidence.extend(["lease", "journal"].map(|check| Finding::unread(check, &what, &error)));
            }
        }
        evidence.extend(checks::classes(&owner.driver, &classes, &drivers));
        evidence.push(checks::nodes(&owner.driver, &drivers));
        evidence
    }

    /// The sidecar needs no permission to list Leases, so they may have to be read by name.
    async fn own_leases(
        &self,
        reader: &Reader,
        listed: ApiResult<Vec<Lease>>,
        owner: &LeaseScope,
    ) -> ApiResult<Vec<Lease>> {
        if !listed.as_ref().is_err_and(|error| error.kind == ErrorKind::Forbidden) {
            return listed;
        }
        let namespace = &self.config.lease_namespace;
        let mut leases = leases::by_name(reader, namespace, owner).await?;
        leases.extend(reader.get::<Lease>(&Key::new(namespace, owner.election())).await?);
        Ok(leases)
    }
}

/// The one driver that has worked from this host, else that the pod mentions, else that has Leases here.
fn guess_driver(
    known: BTreeSet<&str>,
    leases: &[Lease],
    now: Timestamp,
    host: &str,
    pod_text: &str,
) -> Option<String> {
    let statuses: Vec<status::Status> = leases.iter().filter_map(status::Status::read).collect();
    let mut names = known;
    names.extend(statuses.iter().map(|status| status.owner.driver.as_str()));
    let sidecar = |name: &str| SidecarLeases::find(leases, now, name, None);
    let clues: [&dyn Fn(&str) -> bool; 3] = [
        &|name| {
            statuses.iter().any(|each| each.owner.driver == name && each.host.starts_with(host))
                || sidecar(name).election.is_some_and(|lease| holder(&lease).starts_with(host))
        },
        &|name| name.contains('.') && pod_text.contains(name),
        &|name| sidecar(name).exist(),
    ];
    clues.into_iter().find_map(|fits| match names.iter().filter(|name| fits(name)).collect::<Vec<_>>()[..] {
        [only] => Some((*only).to_owned()),
        _ => None,
    })
}

/// The verdict if nothing fails. It offers the fix of the first warning that has one.
fn all_clear(evidence: &[Finding]) -> Finding {
    let [warned, skipped] =
        [Status::Warn, Status::Skip].map(|it| evidence.iter().filter(|each| each.status == it).count());
    let message =
        format!("no fault found; {}, {} skipped", count(warned, "warning"), count(skipped, "check"));
    Finding {
        fix: evidence.iter().find_map(|each| each.fix.clone()),
        ..Finding::ok("doctor", "NoFault", message)
    }
}
