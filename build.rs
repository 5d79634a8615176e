//! Generates the CSI messages, without protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto/csi.proto");
    println!("cargo::rustc-env=CSI_PROVISIONER_VERSION=v{}", env!("CARGO_PKG_VERSION"));
    let descriptors = protox::compile(["csi.proto"], ["proto"])?;
    tonic_prost_build::configure().build_client(false).build_server(false).btree_map(".").compile_fds(descriptors)?;
    Ok(())
}
