//! Connections to the API server: as a rule a single one, with HTTP/2.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http::header::HOST;
use http::{HeaderValue, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};
use tower::BoxError;

use super::dial::Dialer;
use crate::runtime::with_causes;

const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
/// Both the silence that prompts a ping and the time allowed for its answer.
const PING: Duration = Duration::from_secs(5);
const IDLE_LIFE: Duration = Duration::from_secs(90);
/// The API server allows 100. Past that, a Lease renewal would queue behind other requests.
const STREAMS: usize = 95;
/// These bound how much of a list can wait in memory.
const STREAM_WINDOW: u32 = 256 << 10;
const CONNECTION_WINDOW: u32 = 512 << 10;
/// How often a request moves to another connection, because its own closed before it was sent.
const MOVES: usize = 3;

pub type Outgoing = http::Request<Full<Bytes>>;

pub struct Pool {
    dialer: Dialer,
    connections: RefCell<Vec<Rc<Connection>>>,
    /// Held while dialling, so that a burst shares one handshake, or one failure.
    last_failure: Mutex<Option<(Instant, String)>>,
}

/// Each request holds a reference until its reply is read, so the count of references is the load.
pub struct Connection {
    sender: Sender,
    last_used: Cell<Instant>,
}

enum Sender {
    Http1(RefCell<http1::SendRequest<Full<Bytes>>>),
    Http2(http2::SendRequest<Full<Bytes>>),
}

struct Failure {
    error: hyper::Error,
    was_sent: bool,
}

impl Pool {
    pub fn new(dialer: Dialer) -> Self {
        Self { dialer, connections: RefCell::default(), last_failure: Mutex::default() }
    }

    pub async fn send(&self, request: Outgoing) -> Result<(Response<Incoming>, Rc<Connection>), String> {
        let mut moves = 0..MOVES;
        loop {
            let connection = self.connection().await?;
            match connection.send(request.clone()).await {
                Ok(response) => return Ok((response, connection)),
                Err(Failure { was_sent: false, .. }) if moves.next().is_some() => {
                    self.connections.borrow_mut().retain(|each| !Rc::ptr_eq(each, &connection));
                }
                Err(Failure { error, .. }) => return Err(with_causes(&error)),
            }
        }
    }

    /// After a failure: a connection that no ping vouches for may be just as dead as the one that failed.
    pub fn drop_unpinged(&self) {
        self.connections.borrow_mut().retain(|each| matches!(each.sender, Sender::Http2(_)));
    }

    async fn connection(&self) -> Result<Rc<Connection>, String> {
        if let Some(connection) = self.with_room() {
            return Ok(connection);
        }
        let asked = Instant::now();
        let mut last_failure = self.last_failure.lock().await;
        match (self.with_room(), &*last_failure) {
            (Some(connection), _) => return Ok(connection),
            (None, Some((at, cause))) if *at > asked => return Err(cause.clone()),
            (None, _) => {}
        }
        let cause = match timeout(CONNECT_DEADLINE, self.open()).await {
            Ok(Ok(sender)) => {
                let connection = Rc::new(Connection { sender, last_used: Cell::new(Instant::now()) });
                self.connections.borrow_mut().push(Rc::clone(&connection));
                return Ok(connection);
            }
            Ok(Err(error)) => format!("cannot connect: {}", with_causes(&*error)),
            Err(_) => format!("cannot connect within {CONNECT_DEADLINE:?}"),
        };
        *last_failure = Some((Instant::now(), cause.clone()));
        Err(cause)
    }

    fn with_room(&self) -> Option<Rc<Connection>> {
        let now = Instant::now();
        let load = |connection: &Rc<Connection>| Rc::strong_count(connection) - 1;
        let mut connections = self.connections.borrow_mut();
        connections
            .retain(|each| !each.is_closed() && (load(each) > 0 || now < each.last_used.get() + IDLE_LIFE));
        let connection = connections.iter().find(|each| load(each) < each.capacity())?;
        connection.last_used.set(now);
        Some(Rc::clone(connection))
    }

    async fn open(&self) -> Result<Sender, BoxError> {
        let dialed = self.dialer.dial().await?;
        let stream = TokioIo::new(dialed.stream);
        if !dialed.is_http2 {
            let (sender, connection) = http1::handshake(stream).await?;
            tokio::spawn(connection);
            return Ok(Sender::Http1(sender.into()));
        }
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING)
            .keep_alive_timeout(PING)
            .keep_alive_while_idle(true)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .handshake(stream)
            .await?;
        tokio::spawn(connection);
        Ok(Sender::Http2(sender))
    }
}

impl Connection {
    fn capacity(&self) -> usize {
        match self.sender {
            Sender::Http1(_) => 1,
            Sender::Http2(_) => STREAMS,
        }
    }

    fn is_closed(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => sender.borrow().is_closed(),
            Sender::Http2(sender) => sender.is_closed(),
        }
    }

    async fn send(&self, request: Outgoing) -> Result<Response<Incoming>, Failure> {
        let outcome = match &self.sender {
            Sender::Http2(sender) => sender.clone().try_send_request(request).await,
            Sender::Http1(sender) => {
                let ready = poll_fn(|context| sender.borrow_mut().poll_ready(context)).await;
                ready.map_err(|error| Failure { error, was_sent: false })?;
                let response = sender.borrow_mut().try_send_request(with_host_header(request));
                response.await
            }
        };
        outcome.map_err(|mut failed| Failure {
            was_sent: failed.take_message().is_none(),
            error: failed.into_error(),
        })
    }
}

/// HTTP/1.1 wants the host in a header, and only the path in the request line.
fn with_host_header(mut request: Outgoing) -> Outgoing {
    let url = request.uri().clone();
    if let (Some(Ok(host)), Some(path)) =
        (url.authority().map(|host| HeaderValue::from_str(host.as_str())), url.path_and_query())
    {
        request.headers_mut().insert(HOST, host);
        *request.uri_mut() = path.clone().into();
    }
    request
}
