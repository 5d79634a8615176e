//! Opens a stream to the API server: TCP, perhaps a proxy, then TLS.

use std::sync::Arc;
use std::time::Duration;

use http::Uri;
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::TokioIo;
use kube::Config;
use kube::client::ConfigExt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;
use tower::{BoxError, ServiceExt};

use super::proxy;
use crate::runtime::with_causes;

/// HTTP/1.1 has no pings, so there it falls to TCP to notice a dead peer.
const KEEPALIVE: Duration = Duration::from_secs(3);
const KEEPALIVE_PROBES: u32 = 3;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub struct Dialer {
    server: Uri,
    route: Route,
    tls: Option<(TlsConnector, ServerName<'static>)>,
}

enum Route {
    Direct(HttpConnector),
    Socks(SocksV5<HttpConnector>),
    Tunnel(Tunnel<HttpConnector>),
    TlsTunnel(Tunnel<HttpsConnector<HttpConnector>>),
}

pub struct Dialed {
    pub stream: Box<dyn Stream>,
    pub is_http2: bool,
}

impl Dialer {
    pub fn new(config: &Config) -> Result<Self, String> {
        let url = &config.cluster_url;
        let (scheme, usual_port) =
            if url.scheme_str() == Some("https") { ("https", 443) } else { ("http", 80) };
        let server =
            format!("{scheme}://{}:{}", url.host().unwrap_or_default(), url.port_u16().unwrap_or(usual_port));
        let server: Uri = server.parse().map_err(|error| format!("the API server's URL: {error}"))?;
        let proxy = proxy::choose(&server, config.proxy_url.as_ref(), |name| std::env::var(name).ok())?;
        let tls = (scheme == "https").then(|| tls(config)).transpose()?;
        Ok(Self { route: Route::new(proxy, config)?, server, tls })
    }

    pub async fn dial(&self) -> Result<Dialed, BoxError> {
        let server = self.server.clone();
        let stream: Box<dyn Stream> = match &self.route {
            Route::Direct(tcp) => Box::new(tcp.clone().oneshot(server).await?.into_inner()),
            Route::Socks(socks) => Box::new(socks.clone().oneshot(server).await?.into_inner()),
            Route::Tunnel(tunnel) => Box::new(tunnel.clone().oneshot(server).await?.into_inner()),
            Route::TlsTunnel(tunnel) => Box::new(TokioIo::new(tunnel.clone().oneshot(server).await?)),
        };
        let Some((tls, name)) = &self.tls else { return Ok(Dialed { stream, is_http2: false }) };
        let stream = tls.connect(name.clone(), stream).await?;
        Ok(Dialed { is_http2: stream.get_ref().1.alpn_protocol() == Some(b"h2"), stream: Box::new(stream) })
    }
}

impl Route {
    fn new(proxy: Option<Intercept>, config: &Config) -> Result<Self, String> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_keepalive_interval(Some(KEEPALIVE));
        tcp.set_keepalive_retries(Some(KEEPALIVE_PROBES));
        let Some(proxy) = proxy else { return Ok(Self::Direct(tcp)) };
        Ok(match proxy.uri().scheme_str() {
            Some("http") => Self::Tunnel(tunnel(&proxy, tcp)),
            Some("https") => Self::TlsTunnel(tunnel(&proxy, (tcp, tls_settings(config)?).into())),
            _ => {
                let socks = SocksV5::new(proxy.uri().clone(), tcp);
                Self::Socks(match proxy.raw_auth() {
                    Some((user, password)) => socks.with_auth(user.into(), password.into()),
                    None => socks,
                })
            }
        })
    }
}

fn tunnel<C>(proxy: &Intercept, connector: C) -> Tunnel<C> {
    let tunnel = Tunnel::new(proxy.uri().clone(), connector);
    match proxy.basic_auth() {
        Some(header) => tunnel.with_auth(header.clone()),
        None => tunnel,
    }
}

fn tls(config: &Config) -> Result<(TlsConnector, ServerName<'static>), String> {
    let mut settings = tls_settings(config)?;
    settings.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let name = config.tls_server_name.as_deref().filter(|name| !name.is_empty());
    let name = name.unwrap_or(proxy::bare_host(&config.cluster_url));
    let checked =
        ServerName::try_from(name.to_owned()).map_err(|_| format!("{name:?} is not a TLS server name"))?;
    Ok((Arc::new(settings).into(), checked))
}

fn tls_settings(config: &Config) -> Result<tokio_rustls::rustls::ClientConfig, String> {
    config
        .rustls_client_config()
        .map_err(|error| format!("TLS settings for the API server: {}", with_causes(&error)))
}
