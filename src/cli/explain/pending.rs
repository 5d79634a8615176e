//! `explain --pending`: one report for many claims.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::claim;
use super::state::ClusterState;
use crate::cli::options::Common;
use crate::cli::read::Reader;
use crate::cli::report::words::{count, some_of};
use crate::cli::report::{Finding, Report, Verdict};
use crate::cluster::Scope;
use crate::model::Claim;

pub async fn explain(reader: &Reader, namespace: Option<String>, common: &Common) -> Report {
    let place = namespace.as_ref().map_or("any namespace".into(), |name| format!("the namespace {name}"));
    let scope = Scope { namespace, ..Scope::default() };
    let claims = match reader.list(&scope, Claim::is_pending).await {
        Ok(claims) => claims,
        Err(error) => return Finding::unread("claims", &format!("the claims of {place}"), &error).into(),
    };
    if claims.is_empty() {
        let none = Finding::ok("claims", "NonePending", format!("no claim is pending in {place}"));
        return Report { items: Some(Vec::new()), ..none.into() };
    }
    let cluster = ClusterState::read(reader, scope.namespace.as_deref().unwrap_or_default(), &claims).await;
    summary(&Vec::from_iter(claims.iter().map(|each| (each, claim::judge(each, &cluster)))), common)
}

/// Claims of one class with one reason share a paragraph. The fix is the one that frees most of them.
fn summary(reports: &[(&Claim, Report)], common: &Common) -> Report {
    let mut causes: BTreeMap<(&str, &str), (&Report, Vec<String>)> = BTreeMap::new();
    for (claim, report) in reports {
        let (_, claims) = causes.entry((report.reason, claim.class_name())).or_insert((report, Vec::new()));
        claims.push(claim.metadata.key().to_string());
    }
    let order = [Verdict::Fault, Verdict::Unknown, Verdict::Fine];
    let mut causes: Vec<_> = causes.into_values().collect();
    causes.sort_by_key(|(report, claims)| {
        (order.iter().position(|each| *each == report.verdict), usize::MAX - claims.len())
    });
    let [blocked, unclear, fine] =
        order.map(|verdict| reports.iter().filter(|(_, report)| report.verdict == verdict).count());
    let message = format!(
        "{}: {blocked} blocked, {unclear} unclear, {fine} fine",
        count(reports.len(), "pending claim")
    );
    let verdict = match (blocked, unclear) {
        (1.., _) => Finding::fail("claims", "ClaimsBlocked", message),
        (_, 1..) => Finding::unknown("claims", "ClaimsUnclear", message),
        _ => Finding::ok("claims", "NoneBlocked", message),
    };
    let paragraph = |(report, claims): &(&Report, Vec<String>)| {
        let lead = if claims.len() > 1 { "The first: " } else { "" };
        [format!("  {}: {}", report.reason, some_of(claims)), format!("      {lead}{}", report.message)]
    };
    let item = |(claim, report): &(&Claim, Report)| -> Value {
        let mut item = json!(common.aimed(report));
        item["claim"] = json!(claim.metadata.key());
        item
    };
    Report {
        items: Some(reports.iter().map(item).collect()),
        listing: causes.iter().flat_map(paragraph).collect(),
        fix: causes.first().and_then(|(report, _)| report.fix.clone()),
        ..verdict.into()
    }
}
