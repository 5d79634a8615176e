//! The handshake, and when a driver counts as lost.

use futures::FutureExt;
use tokio::time::timeout;

use super::Step::*;
use super::*;
use crate::model::Capabilities;

const AMPLE: Duration = Duration::from_secs(60);

#[test]
fn the_handshake_reads_capabilities_and_skips_unknown_ones() {
    use csi::{controller_service_capability as controller, plugin_capability as plugin};
    run(async |driver| {
        let service = |r#type| csi::PluginCapability {
            r#type: Some(plugin::Type::Service(plugin::Service { r#type })),
        };
        let capabilities = vec![service(1), service(2), service(77), csi::PluginCapability::default()];
        driver.on("GetPluginCapabilities", reply(&csi::GetPluginCapabilitiesResponse { capabilities }));
        let rpc = |r#type| csi::ControllerServiceCapability {
            r#type: Some(controller::Type::Rpc(controller::Rpc { r#type })),
        };
        let capabilities = [1, 7, 14, 77].map(rpc).into();
        driver
            .on("ControllerGetCapabilities", reply(&csi::ControllerGetCapabilitiesResponse { capabilities }));
        let segments = crate::model::Map::from([("node".into(), "n1".into())]);
        let accessible_topology = Some(csi::Topology { segments: segments.clone() });
        driver.on(
            "NodeGetInfo",
            reply(&csi::NodeGetInfoResponse { accessible_topology, ..Default::default() }),
        );

        let session = Socket::new(&driver.path, AMPLE, true, |_| false).connect().await.unwrap();
        let expected = Capabilities {
            name: "scripted.csi.test".into(),
            provisions: true,
            topology: true,
            clones: true,
            modifies: true,
            local_segment: Some(segments),
            ..Capabilities::default()
        };
        assert_eq!(*session.capabilities(), expected);
    });
}

#[test]
fn a_failed_handshake_names_the_step_and_the_socket() {
    let cases = [
        ("Probe", reply(&csi::ProbeResponse { ready: Some(false) }), "the driver says that it is not ready"),
        (
            "Probe",
            vec![OnlyStatus("9", "sick")],
            "Probe failed: rpc error: code = FailedPrecondition desc = sick",
        ),
        ("GetPluginInfo", reply(&()), "GetPluginInfo gave an empty driver name"),
        ("ControllerGetCapabilities", vec![OnlyStatus("12", "")], "ControllerGetCapabilities failed"),
    ];
    for (method, steps, expected) in cases {
        run(async |driver| {
            driver.on(method, steps);
            let error = driver.connect(AMPLE).await.err().unwrap();
            assert!(
                error.starts_with(&format!("CSI driver at {}: {expected}", driver.path.display())),
                "{error}"
            );
        });
    }
}

#[tokio::test]
async fn a_missing_socket_is_told_from_a_dead_one() {
    let path = socket_path();
    let socket = Socket::new(&path, AMPLE, false, |_| false);
    assert!(socket.connect().await.err().unwrap().ends_with("the socket does not exist"));
    // Bound, but never listening.
    let dead = tokio::net::UnixSocket::new_stream().unwrap();
    dead.bind(&path).unwrap();
    let error = socket.connect().await.err().unwrap();
    std::fs::remove_file(&path).unwrap();
    assert!(error.contains("connection refused"), "{error}");
}

#[test]
fn an_idle_connection_that_closes_is_lost_and_not_redialled() {
    run(async |driver| {
        let session = driver.connect(AMPLE).await.unwrap();
        assert_eq!(session.lost().now_or_never(), None);
        driver.closing.cancel();
        let cause = timeout(AMPLE, session.lost()).await.unwrap();
        assert!(cause.ends_with("the connection has closed"), "{cause}");
        assert_eq!(session.lost().now_or_never(), Some(cause));
        let error = create(&session).await.unwrap_err();
        assert_eq!((error.code, error.from_driver), (tonic::Code::Unavailable, false));
    });
}

#[test]
fn a_dropped_session_lets_go_of_its_connection() {
    run(async |driver| {
        drop(driver.connect(AMPLE).await.unwrap());
        // This driver serves no second connection while the first is open.
        driver.connect(AMPLE).await.unwrap();
    });
}

/// A paused clock leaps to the next timer whenever bytes are still in the socket, unless one is always near.
fn run_in_small_leaps(test: impl AsyncFnOnce(Rc<TestDriver>)) {
    run(async |driver| {
        tokio::time::pause();
        spawn_local(async {
            loop {
                sleep(Duration::from_millis(20)).await;
            }
        });
        test(driver).await;
    });
}

fn after(seconds: u64, steps: Vec<Step>) -> Vec<Step> {
    [vec![Sleep(Duration::from_secs(seconds))], steps].concat()
}

#[test]
fn a_slow_call_to_a_driver_that_answers_probes_is_no_loss() {
    for probe in [reply(&()), vec![OnlyStatus("9", "sick")]] {
        run_in_small_leaps(async |driver| {
            let session = driver.connect(Duration::from_secs(120)).await.unwrap();
            driver.on("Probe", probe);
            driver.on("CreateVolume", after(90, reply(&created("disk"))));
            assert_eq!(create(&session).await, Ok(created("disk").volume));
            assert!(driver.count("Probe") > 2);
            assert_eq!(session.lost().now_or_never(), None);
        });
    }
}

#[test]
fn a_driver_that_answers_other_calls_is_busy_and_not_lost() {
    run_in_small_leaps(async |driver| {
        let session = driver.connect(Duration::from_secs(5)).await.unwrap();
        driver.on("Probe", vec![HANG]);
        driver.on("CreateVolume", vec![HANG]);
        driver.on("DeleteVolume", after(2, reply(&())));
        create(&session).await.unwrap_err();
        session.delete_volume("disk", &Secret::default(), false).await.unwrap();
        assert!(timeout(AMPLE, session.lost()).await.is_err());
        assert_eq!(driver.count("Probe"), 2);
    });
}

#[test]
fn a_hung_driver_is_lost_and_the_call_in_flight_goes_on() {
    run_in_small_leaps(async |driver| {
        let session = driver.connect(Duration::from_secs(120)).await.unwrap();
        driver.on("Probe", vec![HANG]);
        driver.on("CreateVolume", after(90, reply(&created("disk"))));
        let (volume, loss) = tokio::join!(create(&session), timeout(Duration::from_secs(41), session.lost()));
        assert!(loss.unwrap().ends_with("so did a Probe for 30s"));
        assert_eq!(volume, Ok(created("disk").volume));
    });
}

#[test]
fn a_short_timeout_also_prompts_the_probe() {
    run_in_small_leaps(async |driver| {
        let session = driver.connect(Duration::from_secs(2)).await.unwrap();
        driver.on("Probe", vec![HANG]);
        driver.on("CreateVolume", vec![HANG]);
        create(&session).await.unwrap_err();
        timeout(Duration::from_secs(3), session.lost()).await.unwrap();
    });
}
