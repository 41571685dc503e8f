use std::io::{BufRead, BufReader};
use std::ops::Deref;
use std::process::{Child, Command, Stdio};

use tempfile::NamedTempFile;

use super::{Client, fixture, test_device};

/// The binary, run in the fixtures' folder.
pub fn icd(arguments: &[&str]) -> Command {
    let mut command = Command::new(std::env::var_os("BINARY").unwrap_or(env!("CARGO_BIN_EXE_icd").into()));
    command
        .args(arguments)
        .current_dir(fixture(""))
        .env("ICD_PORT", "0")
        .env("ICD_THREADS", "2")
        .env("ICD_DEVICE", test_device())
        // So that a GPU meets the tolerances that the CPU does.
        .env("ICD_DTYPE", "f32")
        .env_remove("RUST_LOG");
    if test_device() != "cpu" {
        // Servers run side by side, and each would take nearly all of the card.
        command.env("ICD_KV_CACHE_MB", "256");
    }
    command
}

/// What `icd serve` says when it refuses to start.
#[track_caller]
pub fn refusal(flags: &[&str]) -> String {
    Server::try_spawn(icd(&["serve"]).args(flags)).err().expect("the server started")
}

/// The real binary, on a free loopback port.
pub struct Server {
    client: Client,
    pub process: Child,
    log: NamedTempFile,
}

impl Server {
    #[track_caller]
    pub fn start(flags: &[&str]) -> Self {
        Self::try_spawn(icd(&["serve"]).args(flags)).unwrap()
    }

    pub fn try_spawn(command: &mut Command) -> Result<Self, String> {
        let log = NamedTempFile::new().unwrap();
        let mut process = command.stdout(Stdio::piped()).stderr(log.reopen().unwrap()).spawn().unwrap();
        let line =
            BufReader::new(process.stdout.take().unwrap()).lines().next().map(Result::unwrap).unwrap_or_default();
        let address = line.strip_prefix("Listening on http://").unwrap_or_default().to_owned();
        let mut server = Self { client: Client { address }, process, log };
        if server.address.is_empty() {
            assert!(!server.process.wait().unwrap().success());
            return Err(server.log());
        }
        Ok(server)
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.log.path()).unwrap()
    }
}

impl Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}
