//! Reads and protects the snapshot or claim that a new volume is filled from.

use super::{Attempt, Hold};
use crate::cluster::{Edit, ErrorKind, Scope};
use crate::controller::context::Trigger;
use crate::model::Reason;
use crate::model::{Claim, Grant, Key, Meta, Pv, Record, Snapshot, SnapshotContent, names};
use crate::plan::intent;
use crate::plan::source::{self, Content, Source};
use crate::runtime::digest;

/// Restores that start together race to add one finalizer.
const TRIES_TO_PROTECT: usize = 3;

fn unusable(cause: impl ToString) -> Hold {
    Hold::polled(Reason::Source, cause.to_string())
}

impl Attempt<'_> {
    pub(super) async fn content_of(&self, claim: &Claim) -> Result<Content, Hold> {
        let gate = self.clients.config.gates.cross_namespace_sources;
        let content = source::classify(claim, gate, &self.clients.capabilities).map_err(Hold::invalid)?;
        if let Some(namespace) = source::foreign_namespace(claim) {
            let (mut grants, scope) =
                (Vec::new(), Scope { namespace: Some(namespace.into()), ..Scope::default() });
            let listed = self.clients.api.list(&scope, |grant: Grant| grants.push(grant)).await;
            listed.map_err(|error| {
                Hold::api(format_args!("cannot read the ReferenceGrants of {namespace}"), &error)
            })?;
            source::check_grants(claim, &grants).map_err(unusable)?;
        }
        Ok(content)
    }

    pub(super) async fn read_source(
        &self,
        claim: &Claim,
        source: Source,
    ) -> Result<(intent::Content, Meta), Hold> {
        // A release that began before this attempt may yet remove the finalizer.
        self.cx.sources.until_not_running(&source).await;
        let read = match &source {
            Source::Snapshot(key) => self.read_snapshot(claim, key).await,
            Source::Claim(key) => {
                self.read_original(claim, key).await.map(|(handle, meta, _)| (handle, meta))
            }
        };
        let (kind, name) = (source.kind().resource().kind, &source.key().name);
        let (handle, meta) = read.map_err(|hold| {
            hold.prefixed(&format!("error getting handle for DataSource Type {kind} by Name {name}"))
        })?;
        Ok((intent::Content { source, handle }, meta))
    }

    async fn fetch<R: Record>(&self, key: &Key, doing: &str) -> Result<R, Hold> {
        let found = self.clients.api.get::<R>(key).await.map_err(|error| Hold::api(doing, &error))?;
        found.ok_or_else(|| {
            unusable(format!("{doing}: {} {:?} not found", R::KIND.resource().plural, key.name))
        })
    }

    async fn read_snapshot(&self, claim: &Claim, key: &Key) -> Result<(String, Meta), Hold> {
        let mut snapshot: Snapshot =
            self.fetch(key, &format!("error getting snapshot {} from api server", key.name)).await?;
        self.overlook_deletion(&mut snapshot.metadata, names::SNAPSHOT_FINALIZER);
        let name = source::content_name(claim, &snapshot).map_err(unusable)?;
        let doing = format!("error getting snapshotcontent {name} for snapshot {}", key.name);
        let content: SnapshotContent = self.fetch(&Key::global(name), &doing).await?;
        let keeps_mode = self.clients.config.prevent_volume_mode_conversion;
        let handle =
            source::snapshot_handle(claim, &snapshot, &content, &self.clients.capabilities.name, keeps_mode);
        Ok((handle.map_err(unusable)?, snapshot.metadata))
    }

    /// The handle to clone, and the claim and the PV that have it.
    pub(super) async fn read_original(
        &self,
        claim: &Claim,
        key: &Key,
    ) -> Result<(String, Meta, Option<Pv>), Hold> {
        self.wake_on(Trigger::Bound(digest(key)));
        let doing = format!("error getting PVC {} (namespace {:?}) from api server", key.name, key.namespace);
        let mut original: Claim = self.fetch(key, &doing).await?;
        self.overlook_deletion(&mut original.metadata, names::CLONE_FINALIZER);
        let name = source::source_volume_name(claim, &original).map_err(unusable)?;
        let volume = self
            .read_volume(name)
            .await
            .map_err(|hold| hold.prefixed("claim in dataSource not bound or invalid"))?;
        let handle = source::clone_handle(claim, &original, volume.as_ref(), &self.clients.capabilities.name);
        Ok((handle.map_err(unusable)?, original.metadata, volume))
    }

    /// A claim that has protected its source may finish, even if the source is deleted within the second in which
    /// the claim was made, where the timestamps cannot tell which came first.
    fn overlook_deletion(&self, source: &mut Meta, finalizer: &str) {
        let has_started = self.cx.cache.borrow().claims.wanted(&self.uid).is_some_and(|row| row.has_started);
        source
            .deletion_timestamp
            .take_if(|_| has_started && source.finalizers.iter().any(|each| each == finalizer));
    }

    pub(super) async fn protect_source(&self, source: &Source, checked: Meta) -> Result<(), Hold> {
        self.add_finalizer(source, &checked).await?;
        self.cx.cache.borrow_mut().claims.note_started(&self.uid);
        Ok(())
    }

    async fn add_finalizer(&self, source: &Source, checked: &Meta) -> Result<(), Hold> {
        let doing = format!("cannot protect the data source {}", source.key());
        let mut seen = checked.clone();
        for _ in 0..TRIES_TO_PROTECT {
            if seen.has_finalizer(source.finalizer()) {
                return Ok(());
            }
            match self.clients.api.edit(source.kind(), &seen, Edit::AddFinalizer(source.finalizer())).await {
                Ok(()) => return Ok(()),
                // Many drivers' roles predate this finalizer.
                Err(error) if error.kind == ErrorKind::Forbidden && matches!(source, Source::Snapshot(_)) => {
                    return Ok(());
                }
                Err(error) if error.kind != ErrorKind::Conflict => return Err(Hold::api(doing, &error)),
                Err(_) => {}
            }
            let fresh = self.cx.read_source(source).await.map_err(|error| Hold::api(&doing, &error))?;
            let Some(fresh) = fresh.filter(|fresh| fresh.uid == checked.uid && !fresh.is_deleting()) else {
                break;
            };
            seen = fresh;
        }
        Err(unusable(format!("{doing}: it changed while it was being checked")))
    }
}
