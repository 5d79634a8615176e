//! The messages of `proto/csi.proto`. Those that may hold credentials get their `Debug` here, not from the generator.

use std::fmt::{self, Debug, Formatter};

pub use self::generated::*;
use self::volume_capability::MountVolume;

#[allow(dead_code, clippy::all, reason = "generated, with messages that only the test driver uses")]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/csi.v1.rs"));
}

/// Prints how many values there are, and none of them.
struct Stripped(usize);

impl Debug for Stripped {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match self.0 {
            0 => out.write_str("none"),
            count => write!(out, "***{count} stripped***"),
        }
    }
}

macro_rules! redacted {
    ($message:ident { $($shown:ident),* } hides $hidden:ident) => {
        impl Debug for $message {
            fn fmt(&self, out: &mut Formatter) -> fmt::Result {
                let Self { $($shown,)* $hidden } = self;
                out.debug_struct(stringify!($message))
                    $(.field(stringify!($shown), $shown))*
                    .field(stringify!($hidden), &Stripped($hidden.len()))
                    .finish()
            }
        }
    };
}

redacted!(CreateVolumeRequest {
    name, capacity_range, volume_capabilities, parameters, volume_content_source, accessibility_requirements,
    mutable_parameters
} hides secrets);
redacted!(DeleteVolumeRequest { volume_id } hides secrets);
redacted!(MountVolume { fs_type, volume_mount_group } hides mount_flags);
