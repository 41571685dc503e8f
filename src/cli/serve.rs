//! `icd serve`.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Result, ensure};
use clap::{ArgMatches, Args};

use super::{ModelFlags, start_logs};
use crate::config::ServerSettings;
use crate::http::{self, Listener};
use crate::metrics::Metrics;
use crate::service::{self, Service};

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    server: ServerSettings,
}

impl Serve {
    pub fn run(self, matches: &ArgMatches) -> Result<()> {
        let layers = self.model.layers(matches)?;
        let (model, server) = (layers.apply(&self.model.settings)?, layers.apply(&self.server)?);
        let is_usable = |key: &String| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(server.api_key.iter().all(is_usable), "`api_key` must be visible ASCII characters, and not empty");
        start_logs(server.log_format);
        let has_key = server.api_key.is_some();
        if !has_key && !server.host.is_loopback() {
            tracing::warn!("anyone who can reach {} can use this server; set --api-key to close it", server.host);
        }

        // Requests are prepared on blocking threads. A few are enough, and they leave the cores to the engine.
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(2).max_blocking_threads(8).enable_all().build()?;
        let listener = Listener::bind(&server)?;
        let service = Service::start(service::load(&model)?, &model, Metrics::new(server.vllm_metric_names))?;
        let served = runtime.block_on(async {
            http::serve(listener, service, server, |address| announce(address, has_key), stop_signal()?).await
        });
        runtime.shutdown_background();
        served
    }
}

fn announce(mut address: SocketAddr, has_key: bool) {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let key = if has_key { r#" -H "Authorization: Bearer $ICD_API_KEY""# } else { "" };
    let body = r#"{"messages": [{"role": "user", "content": "Who was Ada Lovelace?"}], "max_tokens": 64}"#;
    let text =
        format!("Listening on http://{address}\n\n  curl http://{address}/v1/chat/completions{key} -d '{body}'\n\n");
    // A closed stdout is no reason to stop serving.
    std::io::stdout().write_all(text.as_bytes()).ok();
}

/// Resolves on SIGTERM or Ctrl-C. A second Ctrl-C ends the process at once.
fn stop_signal() -> Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_close()?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = tokio::signal::ctrl_c() => {}
        }
        tokio::spawn(async {
            tokio::signal::ctrl_c().await.ok();
            std::process::exit(130);
        });
    })
}
