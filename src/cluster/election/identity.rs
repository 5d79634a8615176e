//! Who this process is in the election.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use crate::cluster::lease_names::clean;
use crate::model::{Key, stable_digest};

const SLOTS: u32 = 1024;

/// `<hostname>_<n>`, where n is the lowest slot that no other replica in this network namespace holds.
///
/// Replicas on one host's network therefore differ, while a restarted container gets its old name back and resumes
/// at once. The kernel frees a slot, an abstract socket, when its process dies.
pub struct Identity {
    pub name: String,
    _slot: Option<UnixListener>,
}

impl Identity {
    pub fn claim(hostname: &str, lease: &Key) -> Self {
        let prefix = format!("csi-provisioner/{}", stable_digest(lease.to_string().as_bytes()));
        let bind =
            |slot| UnixListener::bind_addr(&SocketAddr::from_abstract_name(format!("{prefix}/{slot}"))?);
        let free = (0..SLOTS).find_map(|slot| Some((slot, Some(bind(slot).ok()?))));
        // Where abstract sockets are not allowed, being unique matters more than resuming.
        let (number, _slot) = free.unwrap_or_else(|| (fastrand::u32(SLOTS..), None));
        Self { name: format!("{}_{number}", clean(hostname)), _slot }
    }

    #[cfg(test)]
    pub fn fixed(hostname: &str, _: &Key) -> Self {
        Self { name: format!("{hostname}_0"), _slot: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replicas_on_one_host_differ() {
        let lease = Key::new("identity-test", std::process::id().to_string());
        let (first, second) = (Identity::claim("host.a", &lease), Identity::claim("host.a", &lease));
        assert_eq!([first.name, second.name], ["host-a_0", "host-a_1"]);
    }
}
