//! Asks a driver whether it is ready, what it is called and what it can do.

use super::channel::{Call, Channel};
use super::metrics::Meter;
use crate::model::Capabilities;
use crate::model::csi;
use crate::model::csi::controller_service_capability::{self as controller, rpc::Type as Rpc};
use crate::model::csi::plugin_capability::{self as plugin, service::Type as Service};

pub async fn run(
    channel: &mut Channel,
    node_info: bool,
    replaces_in_tree: fn(&str) -> bool,
) -> Result<Capabilities, String> {
    if ask(channel, csi::ProbeRequest {}).await?.ready == Some(false) {
        return Err("the driver says that it is not ready".into());
    }
    let name = ask(channel, csi::GetPluginInfoRequest {}).await?.name;
    if name.is_empty() {
        return Err("GetPluginInfo gave an empty driver name".into());
    }
    channel.meter = Meter::named(&name, replaces_in_tree(&name));

    let services = ask(channel, csi::GetPluginCapabilitiesRequest {}).await?.capabilities;
    let serves = |wanted: Service| {
        let wanted = plugin::Type::Service(plugin::Service { r#type: wanted.into() });
        services.iter().any(|each| each.r#type == Some(wanted))
    };
    let calls = ask(channel, csi::ControllerGetCapabilitiesRequest {}).await?.capabilities;
    let can = |wanted: Rpc| {
        let wanted = controller::Type::Rpc(controller::Rpc { r#type: wanted.into() });
        calls.iter().any(|each| each.r#type == Some(wanted))
    };
    let local =
        if node_info { ask(channel, csi::NodeGetInfoRequest {}).await?.accessible_topology } else { None };
    Ok(Capabilities {
        name,
        provisions: serves(Service::ControllerService) && can(Rpc::CreateDeleteVolume),
        topology: serves(Service::VolumeAccessibilityConstraints),
        attaches: can(Rpc::PublishUnpublishVolume),
        snapshots: can(Rpc::CreateDeleteSnapshot),
        clones: can(Rpc::CloneVolume),
        modifies: can(Rpc::ModifyVolume),
        single_node_multi_writer: can(Rpc::SingleNodeMultiWriter),
        local_segment: local.map(|topology| topology.segments),
    })
}

async fn ask<C: Call>(channel: &Channel, request: C) -> Result<C::Reply, String> {
    let method = C::METHOD.rsplit('/').next().unwrap_or_default();
    channel.call(request, false).await.map_err(|error| format!("{method} failed: {error}"))
}
