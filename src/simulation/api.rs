//! The API server as one process reaches it, over a network that loses, delays and leaves in doubt.

use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::task::spawn_local;
use tokio::time::{sleep, sleep_until};

use super::clock::is_ahead;
use super::dice::{chance, some_time};
use super::fuse::Fuse;
use super::objects::PV_PROTECTION;
use super::store::meta_of;
use super::world::World;
use crate::cluster::{ApiError, ApiResult, Backend, Change, Edit, ErrorKind, Event, Permission, Scope};
use crate::model::{Key, Kind, Lease, Object, Pv};

/// The longest, in seconds, that a request takes to arrive, and its reply to return.
pub const LONGEST_DELAY: f64 = 8.0;

pub struct Connection {
    pub world: Rc<World>,
    pub fuse: Rc<Fuse>,
}

fn fail<T>(fault: ErrorKind) -> ApiResult<T> {
    Err(ApiError::new(fault, format!("{fault:?}")))
}

fn is_in(scope: &Scope, key: &Key) -> bool {
    scope.namespace.as_ref().is_none_or(|it| *it == key.namespace)
        && scope.name.as_ref().is_none_or(|it| *it == key.name)
}

impl Connection {
    fn is_forbidden(&self, verb: &str, kind: Kind) -> bool {
        self.world
            .weather
            .borrow()
            .forbidden
            .is_some_and(|(only, of)| of == kind && only.is_none_or(|only| only == verb))
    }

    /// Says whether the network will delay this request or its reply.
    async fn admit(&self, verb: &str, kind: Kind) -> ApiResult<bool> {
        sleep(Duration::from_millis(fastrand::u64(1..4))).await;
        let weather = self.world.weather.borrow();
        let is_troubled = chance(weather.api_trouble);
        if is_ahead(weather.api_down_until) || is_troubled && chance(0.3) {
            return fail(ErrorKind::Unavailable);
        }
        if self.is_forbidden(verb, kind) { fail(ErrorKind::Forbidden) } else { Ok(is_troubled) }
    }

    async fn read<T>(&self, verb: &str, kind: Kind, read: impl FnOnce(&World) -> T) -> ApiResult<T> {
        let is_slow = self.admit(verb, kind).await?;
        if is_slow {
            sleep(some_time(LONGEST_DELAY)).await;
        }
        let answer = read(&self.world);
        if is_slow {
            sleep(some_time(LONGEST_DELAY)).await;
        }
        Ok(answer)
    }

    async fn write<T: 'static>(
        &self,
        verb: &str,
        kind: Kind,
        write: impl FnOnce(&World) -> ApiResult<T> + 'static,
    ) -> ApiResult<T> {
        self.fuse.burn().await;
        let outcome = if self.admit(verb, kind).await? {
            // It lands even if its sender has given up, or died.
            let world = self.world.clone();
            let landing = spawn_local(async move {
                sleep(some_time(LONGEST_DELAY)).await;
                write(&world)
            });
            sleep(some_time(LONGEST_DELAY)).await;
            if chance(0.6) { fail(ErrorKind::Unavailable) } else { landing.await.unwrap() }
        } else {
            write(&self.world)
        };
        self.fuse.burn().await;
        outcome
    }
}

fn volume_with(world: &World, name: &str, uid: &str) -> ApiResult<Pv> {
    match world.store.get::<Pv>(&Key::global(name)) {
        Some(volume) if volume.metadata.uid == uid => Ok(volume),
        Some(_) => fail(ErrorKind::Conflict),
        None => fail(ErrorKind::NotFound),
    }
}

#[async_trait(?Send)]
impl Backend for Connection {
    async fn get(&self, kind: Kind, key: &Key) -> ApiResult<Option<Object>> {
        let found = self
            .read("get", kind, |world| world.store.object(kind, key).inspect(|it| world.audit.note_read(it)));
        found.await
    }

    async fn list(
        &self,
        kind: Kind,
        scope: &Scope,
        each: &mut dyn FnMut(Option<Object>),
    ) -> ApiResult<String> {
        let (objects, version) =
            self.read("list", kind, |world| (world.store.objects(kind), world.store.version())).await?;
        for (_, object) in objects.into_iter().filter(|(key, _)| is_in(scope, key)) {
            each(Some(object));
            // The list may also stall, or break, half way.
            if chance(self.world.weather.borrow().api_trouble) {
                self.read("list", kind, |_| ()).await?;
            }
        }
        Ok(version.to_string())
    }

    async fn watch(
        &self,
        kind: Kind,
        scope: &Scope,
        version: &mut String,
        each: &mut dyn FnMut(Change<Object>),
    ) -> ApiResult<()> {
        self.admit("watch", kind).await?;
        let store = &self.world.store;
        let (signal, cuts, mut seen) = (store.signal(kind), store.cuts.get(), version.parse().unwrap());
        if seen < store.compacted.get() {
            return fail(ErrorKind::Expired);
        }
        each(Change::Alive);
        loop {
            let stall = self.world.weather.borrow().stalls.get(&kind).copied();
            if let Some(end) = stall.filter(|end| is_ahead(Some(*end))) {
                sleep_until(end).await;
            }
            if store.cuts.get() != cuts {
                return fail(ErrorKind::Unavailable);
            }
            for (_, _, change) in
                store.history.borrow()[seen..].iter().filter(|(of, key, _)| *of == kind && is_in(scope, key))
            {
                each(change.clone());
            }
            seen = store.version();
            *version = seen.to_string();
            signal.raised().await;
        }
    }

    async fn edit(&self, kind: Kind, key: &Key, version: &str, edit: Edit<'_>) -> ApiResult<()> {
        let Some(mut object) = self.world.store.object(kind, key) else {
            return self.write("update", kind, |_| fail(ErrorKind::NotFound)).await;
        };
        let meta = meta_of(&mut object).unwrap();
        let is_allowed = meta.resource_version == version
            && !(meta.is_deleting() && matches!(edit, Edit::AddFinalizer(_)));
        match edit {
            Edit::AddFinalizer(name) => meta.finalizers.push(name.into()),
            Edit::RemoveFinalizer(name) => meta.finalizers.retain(|each| each != name),
            Edit::SetAnnotation(key, value) => _ = meta.annotations.insert(key.into(), value.into()),
            Edit::RemoveAnnotation(key) => _ = meta.annotations.remove(key),
        }
        let (key, version, is_release) =
            (key.clone(), version.to_owned(), matches!(edit, Edit::RemoveFinalizer(_)));
        if let Some(stored) = self.world.store.object(kind, &key).filter(|_| is_release && is_allowed) {
            self.world.audit.note_release(&self.world, &stored);
        }
        // Assumed: nothing starts to read a source while a release that its sender gave up on is still on its way.
        let waiting = Rc::new(());
        let sender = Rc::downgrade(&waiting);
        let update = move |world: &World| {
            let Some(mut stored) = world.store.object(kind, &key) else { return fail(ErrorKind::NotFound) };
            if !is_allowed || meta_of(&mut stored).unwrap().resource_version != version {
                return fail(ErrorKind::Conflict);
            }
            if is_release && sender.strong_count() > 0 {
                world.audit.note_release(world, &stored);
            }
            world.store.put_object(kind, key, object);
            Ok(())
        };
        self.write("update", kind, update).await
    }

    async fn create_pv(&self, volume: &Pv) -> ApiResult<()> {
        let mut volume = volume.clone();
        volume.metadata.finalizers.push(PV_PROTECTION.into());
        let create = move |world: &World| {
            if world.store.object(Kind::Pv, &volume.metadata.key()).is_some() {
                return fail(ErrorKind::AlreadyExists);
            }
            world.audit.note_volume(world, &volume);
            world.store.put(volume);
            Ok(())
        };
        self.write("create", Kind::Pv, create).await
    }

    async fn delete_pv(&self, name: &str, uid: &str) -> ApiResult<()> {
        let (name, uid) = (name.to_owned(), uid.to_owned());
        let delete = move |world: &World| {
            volume_with(world, &name, &uid).map(|it| world.store.delete(Kind::Pv, &it.metadata.key()))
        };
        self.write("delete", Kind::Pv, delete).await
    }

    async fn patch_pv(
        &self,
        name: &str,
        uid: &str,
        version: Option<&str>,
        patch: &crate::model::PvPatch,
    ) -> ApiResult<()> {
        let change = patch.clone();
        let (name, uid, version) = (name.to_owned(), uid.to_owned(), version.map(str::to_owned));
        let patch = move |world: &World| {
            let mut volume = volume_with(world, &name, &uid)?;
            if version.is_some_and(|version| version != volume.metadata.resource_version) {
                return fail(ErrorKind::Conflict);
            }
            change.apply(&mut volume);
            world.store.put(volume);
            Ok(())
        };
        self.write("patch", Kind::Pv, patch).await
    }

    async fn put_lease(&self, lease: &Lease) -> ApiResult<Lease> {
        let (lease, meta) = (lease.clone(), lease.metadata.clone());
        let key = Key::new(meta.namespace.unwrap(), meta.name.unwrap());
        let verb = if meta.resource_version.is_some() { "update" } else { "create" };
        let put = move |world: &World| match (world.store.get::<Lease>(&key), meta.resource_version) {
            (Some(_), None) => fail(ErrorKind::AlreadyExists),
            (None, Some(_)) => fail(ErrorKind::Conflict),
            (Some(stored), sent) if stored.metadata.resource_version != sent => fail(ErrorKind::Conflict),
            _ => {
                world.store.put_object(Kind::Lease, key.clone(), lease.into());
                Ok(world.store.get(&key).unwrap())
            }
        };
        self.write(verb, Kind::Lease, put).await
    }

    async fn put_event(&self, _: &Event) -> ApiResult<()> {
        Ok(())
    }

    async fn may(&self, right: &Permission) -> ApiResult<bool> {
        if is_ahead(self.world.weather.borrow().api_down_until) {
            return fail(ErrorKind::Unavailable);
        }
        Ok(!self.is_forbidden(right.verb, right.kind))
    }
}
