//! A real Valkey that wants a password and keeps nothing on disk.

use std::{fs, net::SocketAddr, path::PathBuf, process::Command};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

use crate::{Process, free_address, process::Signal, tool};

pub const PASSWORD: &str = "valkey-s3cret";

pub struct Valkey {
    pub address: SocketAddr,
    tls: bool,
    server: Process,
    dir: TempDir,
}

impl Valkey {
    pub async fn start() -> Self {
        Self::launch(false).await
    }

    /// One that speaks only TLS, with a certificate from [`Self::ca_file`].
    pub async fn start_with_tls() -> Self {
        Self::launch(true).await
    }

    async fn launch(tls: bool) -> Self {
        let (address, dir) = (free_address(), TempDir::new().unwrap());
        write_certificates(&dir, address);
        Self { address, tls, server: server(&dir, address, tls).await, dir }
    }

    /// With the password.
    pub fn url(&self) -> String {
        format!("{}://:{PASSWORD}@{}", if self.tls { "rediss" } else { "redis" }, self.address)
    }

    pub fn ca_file(&self) -> PathBuf {
        self.dir.path().join("ca.crt")
    }

    pub fn stop(&mut self) {
        self.server.kill();
    }

    /// Kills it if it runs, and starts it again, empty.
    pub async fn restart(&mut self) {
        self.stop();
        self.server = server(&self.dir, self.address, self.tls).await;
    }

    /// Stalls it, with its connections open.
    pub fn freeze(&self) {
        self.server.signal(Signal::STOP);
    }

    pub fn thaw(&self) {
        self.server.signal(Signal::CONT);
    }
}

async fn server(dir: &TempDir, address: SocketAddr, tls: bool) -> Process {
    let mut command = Command::new(tool("valkey-server"));
    // By default it would listen on every interface.
    command.current_dir(dir).args(["--bind", &address.ip().to_string(), "--save", "", "--requirepass", PASSWORD]);
    if tls {
        command.args(["--port", "0", "--tls-auth-clients", "no"]);
        command.args(["--tls-cert-file", "tls.crt", "--tls-key-file", "tls.key"]);
    }
    command.args([if tls { "--tls-port" } else { "--port" }, &address.port().to_string()]);
    let mut server = Process::spawn("valkey", &mut command);
    server.listens_on(address).await;
    server
}

fn write_certificates(dir: &TempDir, address: SocketAddr) {
    let mut ca = CertificateParams::default();
    ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    ca.distinguished_name.push(DnType::CommonName, "valkey test authority");
    let (ca, key) =
        (CertifiedIssuer::self_signed(ca, KeyPair::generate().unwrap()).unwrap(), KeyPair::generate().unwrap());
    let leaf = CertificateParams::new([address.ip().to_string()]).unwrap().signed_by(&key, &ca).unwrap();
    for (name, pem) in [("ca.crt", ca.pem()), ("tls.crt", leaf.pem()), ("tls.key", key.serialize_pem())] {
        fs::write(dir.path().join(name), pem).unwrap();
    }
}
