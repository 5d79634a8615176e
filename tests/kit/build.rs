//! Generates the server side of the CSI services.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto/csi.proto");
    let descriptors = protox::compile(["csi.proto"], ["../../proto"])?;
    tonic_prost_build::configure().build_client(false).btree_map(".").compile_fds(descriptors)?;
    Ok(())
}
