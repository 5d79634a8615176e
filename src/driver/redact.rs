//! `Debug` for the messages that may hold credentials. The build script leaves it out of the generated code.

use std::fmt::{self, Debug, Formatter};

use super::csi::volume_capability::MountVolume;
use super::csi::{CreateVolumeRequest, DeleteVolumeRequest};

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
