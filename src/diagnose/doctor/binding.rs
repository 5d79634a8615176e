//! Whom a provisioner's ClusterRoleBinding names now, when it no longer names us.

use std::cmp::Reverse;

use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, Subject};

use super::rights::Account;
use crate::diagnose::reader::Reader;
use crate::diagnose::report::Finding;
use crate::diagnose::words::some_of;

pub async fn check(reader: &Reader, account: &Account) -> Finding {
    match tokio::try_join!(reader.objects("", ""), reader.objects("", "")) {
        Ok((roles, bindings)) => judge(&roles, &bindings, account),
        Err(error) => {
            Finding::unread("binding", "ClusterRoleBindings; doctor --from can, with your own rights", &error)
        }
    }
}

fn judge(roles: &[ClusterRole], bindings: &[ClusterRoleBinding], account: &Account) -> Finding {
    let is_for_provisioner = |binding: &&ClusterRoleBinding| {
        let name = &binding.role_ref.name;
        !name.starts_with("system:")
            && roles.iter().any(|role| role.metadata.name.as_ref() == Some(name) && creates_volumes(role))
    };
    let has_namesake = |binding: &ClusterRoleBinding| {
        subjects(binding).any(|subject| matches!(account, Account::Service(key) if key.name == subject.name))
    };
    // A second install in another namespace leaves the account's name, and a time of change.
    let suspects =
        bindings.iter().filter(is_for_provisioner).map(|each| ((changed_at(each), has_namesake(each)), each));
    let suspect = suspects
        .filter(|(clues, _)| *clues != (None, false))
        .min_by_key(|((at, namesake), _)| Reverse((*namesake, *at)));
    let Some((_, binding)) = suspect else {
        return Finding::warn(
            "binding",
            "BindingNotFound",
            "no ClusterRoleBinding looks as if it had been the sidecar's",
        );
    };
    let place =
        |subject: &Subject| subject.namespace.as_ref().map(|name| format!("{name}/")).unwrap_or_default();
    let named = some_of(
        subjects(binding).map(|subject| format!("{} {}{}", subject.kind, place(subject), subject.name)),
    );
    let message = format!(
        "the ClusterRoleBinding {} grants a provisioner's rights and now names {}; another install may have overwritten it",
        binding.metadata.name.as_deref().unwrap_or_default(),
        if named.is_empty() { "nobody" } else { &named },
    );
    Finding::warn("binding", "BindingNamesAnother", message)
}

fn subjects(binding: &ClusterRoleBinding) -> impl Iterator<Item = &Subject> {
    binding.subjects.iter().flatten()
}

fn creates_volumes(role: &ClusterRole) -> bool {
    role.rules.iter().flatten().any(|rule| {
        rule.resources.iter().flatten().any(|each| each == "persistentvolumes")
            && rule.verbs.iter().any(|verb| verb == "create" || verb == "*")
    })
}

/// `None` if it is as it was created.
fn changed_at(binding: &ClusterRoleBinding) -> Option<i64> {
    let writes = binding.metadata.managed_fields.iter().flatten().filter_map(|entry| entry.time.as_ref());
    let last = writes.max().filter(|last| Some(*last) > binding.metadata.creation_timestamp.as_ref());
    last.map(|time| time.0.as_second())
}
