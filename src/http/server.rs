//! Accepts connections, and shuts down without losing answers.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, bail};
use axum::extract::Request;
use axum::http::{HeaderValue, header};
use axum::middleware::Next;
use axum::response::Response;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{RwLock, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutStream;

use super::error::Result;
use super::observe::hold_until_sent;
use super::{App, State, router};
use crate::config::ServerSettings;
use crate::error::Error;
use crate::service::Service;

const BACKLOG: u32 = 4096;
/// Time for the last bytes of finished answers to leave.
const FLUSH: Duration = Duration::from_secs(1);

/// A claimed port. It refuses connections until it is served, so a clash shows before a long download does.
pub struct Listener(TcpSocket);

impl Listener {
    pub fn bind(settings: &ServerSettings) -> anyhow::Result<Self> {
        let address = SocketAddr::new(settings.host, settings.port);
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(address).with_context(|| format!("cannot listen on {address}; choose another --port or --host"))?;
        Ok(Self(socket))
    }
}

#[derive(Default)]
pub(super) struct Lifecycle {
    leaving: AtomicBool,
    /// Each answer in progress holds a read lock. Shutdown waits for the write lock, which also bars new readers.
    work: Arc<RwLock<()>>,
}

impl Lifecycle {
    pub fn is_leaving(&self) -> bool {
        self.leaving.load(Ordering::Relaxed)
    }
}

/// Lets new work in, unless the server is draining or the queue is full.
pub(super) async fn admit(app: State, request: Request, next: Next) -> Result<Response> {
    let working = app.lifecycle.work.clone().try_read_owned().map_err(|_| Error::ShuttingDown)?;
    app.service.engine.require_room()?;
    let mut response = next.run(request).await;
    if app.lifecycle.is_leaving() {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    Ok(hold_until_sent(response, working))
}

/// Serves until `stop` resolves and running answers have ended. Calls `announce` once it is listening.
pub async fn serve(
    listener: Listener,
    service: Arc<Service>,
    settings: ServerSettings,
    announce: impl FnOnce(SocketAddr),
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let listener = listener.0.listen(BACKLOG).context("cannot listen; choose another --port")?;
    let preparing = Arc::new(Semaphore::new(service.engine.limits().capacity()));
    let app = Arc::new(App {
        service,
        settings,
        lifecycle: Lifecycle::default(),
        preparing,
        started: chrono::Utc::now().timestamp(),
    });
    let connections = GracefulShutdown::new();
    let drained = pin!(async {
        stop.await;
        tracing::info!("shutting down");
        app.lifecycle.leaving.store(true, Ordering::Relaxed);
        sleep(Duration::from_secs(app.settings.shutdown_delay)).await;
        timeout(Duration::from_secs(app.settings.shutdown_timeout), app.lifecycle.work.write()).await
    });
    announce(listener.local_addr()?);
    let closed_to_work = tokio::select! {
        drained = drained => drained,
        () = app.service.engine.stopped() => bail!("the engine has stopped"),
        never = accept(&listener, &app, &connections) => never,
    };
    drop(listener);
    if closed_to_work.is_err() {
        tracing::warn!("answers still running after shutdown_timeout are cut off");
    }
    timeout(FLUSH, connections.shutdown()).await.ok();
    Ok(())
}

async fn accept<T>(listener: &TcpListener, app: &Arc<App>, connections: &GracefulShutdown) -> T {
    let routes = TowerToHyperService::new(router(app));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(Duration::from_secs(app.settings.header_timeout.get()));
    loop {
        match listener.accept().await {
            Ok((socket, _)) => {
                // Each token leaves at once.
                socket.set_nodelay(true).ok();
                let mut socket = TimeoutStream::new(socket);
                socket.set_write_timeout(Some(Duration::from_secs(app.settings.idle_timeout.get())));
                tokio::spawn(connections.watch(http.serve_connection(TokioIo::new(Box::pin(socket)), routes.clone())));
            }
            Err(error) => {
                // Most often out of file descriptors, which closing connections will give back.
                tracing::warn!("cannot accept a connection: {error}");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}
