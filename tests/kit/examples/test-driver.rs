//! The test driver as a program, with snapshots, clones, topology and capacity. It runs until it is killed.

use std::path::PathBuf;

use clap::Parser;
use testkit::{Capability, Driver};

#[derive(Parser)]
struct Options {
    /// The Unix socket to listen on
    socket: PathBuf,
    /// The driver's name
    #[arg(long, default_value = "driver.csi.test")]
    name: String,
}

fn main() {
    let options = Options::parse();
    let driver = Driver::new(&options.name, options.socket);
    driver.configure(|settings| {
        settings.topology = true;
        settings.record = false;
        settings.capabilities.extend([
            Capability::PublishUnpublishVolume,
            Capability::ListVolumes,
            Capability::GetCapacity,
            Capability::CreateDeleteSnapshot,
            Capability::ListSnapshots,
            Capability::CloneVolume,
        ]);
    });
    driver.start();
    loop {
        std::thread::park();
    }
}
