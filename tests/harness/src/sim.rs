//! `usher sim-server` as a process.

use std::net::SocketAddr;

use crate::{Process, free_address, usher};

pub struct SimServer {
    pub address: SocketAddr,
    pub process: Process,
}

impl SimServer {
    /// Serves the model `mock`, unless the flags name another.
    pub async fn start(flags: &[&str]) -> Self {
        let (address, mut command) = (free_address(), usher());
        command.args(["sim-server", &format!("--listen={address}")]).env("USHER_MODEL", "mock").args(flags);
        let mut process = Process::spawn("sim-server", &mut command);
        process.listens_on(address).await;
        Self { address, process }
    }
}
