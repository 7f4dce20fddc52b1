//! Child processes, and where to find their programs.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::atomic::{AtomicU16, Ordering},
    time::Duration,
};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use tempfile::NamedTempFile;
use tokio::net::TcpSocket;

use crate::isolation::is_isolated;
use crate::wait::{eventually, until};

/// The checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

/// The path of a tool that `tests/tools.sh` knows, downloaded if need be.
pub fn tool(name: &str) -> PathBuf {
    let output = Command::new(root().join("tests/tools.sh")).arg(name).stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "cannot get {name}");
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// `$USHER_BIN`, else the binary that Cargo built beside the running test or benchmark.
pub fn usher_path() -> PathBuf {
    let built = || std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("usher");
    std::env::var_os("USHER_BIN").map_or_else(built, PathBuf::from)
}

/// A command for `usher`, cut off from the developer's own cluster and settings.
pub fn usher() -> Command {
    usher_at(&usher_path())
}

/// The same for another build of it.
pub fn usher_at(binary: &Path) -> Command {
    let mut command = Command::new(binary);
    command.env_clear().env("KUBECONFIG", "/dev/null").envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command
}

/// A loopback address that nothing listens on, and that nothing else will take: each test process has an IP of its own,
/// and hands out each port once, from below the range that the kernel gives to outgoing connections.
pub fn free_address() -> SocketAddr {
    // Browsers refuse 10080.
    static NEXT_PORT: AtomicU16 = AtomicU16::new(10_100);
    let [_, a, b, c] = std::process::id().to_be_bytes();
    let ip = if is_isolated() { Ipv4Addr::LOCALHOST } else { Ipv4Addr::new(127, 64 + a, b, c) };
    loop {
        let address = SocketAddr::from((ip, NEXT_PORT.fetch_add(1, Ordering::Relaxed)));
        // Without listening: a process that another thread spawns just now would keep a listener alive for a moment.
        let probe = TcpSocket::new_v4().unwrap();
        probe.set_reuseaddr(true).unwrap();
        if probe.bind(address).is_ok() {
            return address;
        }
    }
}

/// A running program. It is killed when dropped, and its output is shown if the test is failing.
pub struct Process {
    name: String,
    child: Child,
    log: NamedTempFile,
}

impl Process {
    pub fn spawn(name: &str, command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let file = fs::File::options().append(true).open(&log).unwrap();
        let child = command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file).spawn();
        Self { name: name.into(), child: child.unwrap_or_else(|error| panic!("cannot start {name}: {error}")), log }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Its standard output and error so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into()
    }

    pub async fn logs(&self, text: &str) {
        until(&format!("{} to log {text:?}", self.name), async || self.log().contains(text)).await;
    }

    pub async fn listens_on(&mut self, address: SocketAddr) {
        until(&format!("{} to listen on {address}", self.name), async || {
            assert!(self.is_running(), "{} has exited", self.name);
            tokio::net::TcpStream::connect(address).await.is_ok()
        })
        .await;
    }

    /// For a stop or a kill, returns once no thread runs.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        let runs = || {
            let threads = fs::read_dir(format!("/proc/{}/task", self.id())).into_iter().flatten().flatten();
            let mut stats = threads.filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok());
            stats.any(|stat| !stat.contains(") T ") && !stat.contains(") Z "))
        };
        while [Signal::STOP, Signal::KILL].contains(&signal) && runs() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn children(&self) -> Vec<Pid> {
        children_of(&self.id().to_string())
    }

    /// For a program whose processes would outlive it.
    pub fn kill_with_descendants(&mut self) {
        let (mut all, mut next) = (if self.is_running() { self.children() } else { Vec::new() }, 0);
        while let Some(pid) = all.get(next) {
            all.extend(children_of(&pid.to_string()));
            next += 1;
        }
        self.kill();
        all.into_iter().for_each(|pid| _ = rustix::process::kill_process(pid, Signal::KILL));
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub async fn exit(&mut self) -> ExitStatus {
        let what = format!("{} to exit", self.name);
        eventually(&what, async || self.child.try_wait().unwrap()).await
    }

    /// Sends SIGKILL and waits.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn resident_bytes(&self) -> u64 {
        self.memory("VmRSS:")
    }

    pub fn peak_resident_bytes(&self) -> u64 {
        self.memory("VmHWM:")
    }

    fn memory(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() * 1024
    }

    /// The CPU time of all its threads, those that have ended too.
    pub fn cpu_time(&self) -> Duration {
        let pid = nix::unistd::Pid::from_raw(self.id() as i32);
        nix::time::clock_getcpuclockid(pid).unwrap().now().unwrap().into()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- {} ---\n{}", self.name, lines[lines.len().saturating_sub(40)..].join("\n"));
        }
    }
}

fn children_of(parent: &str) -> Vec<Pid> {
    let stats =
        fs::read_dir("/proc").unwrap().filter_map(|entry| fs::read_to_string(entry.ok()?.path().join("stat")).ok());
    let child = |stat: String| {
        let own_parent = stat.rsplit_once(") ")?.1.split(' ').nth(1)?;
        Pid::from_raw(stat.split(' ').next()?.parse().ok()?).filter(|_| own_parent == parent)
    };
    stats.filter_map(child).collect()
}

/// Lets this process open as many files as it may.
pub fn raise_file_limit() {
    let mut files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    files.current = files.maximum;
    rustix::process::setrlimit(rustix::process::Resource::Nofile, files).unwrap();
}

/// The value of this program's argument `NAME=VALUE`.
pub fn argument(name: &str) -> Option<String> {
    std::env::args().find_map(|argument| Some(argument.strip_prefix(name)?.strip_prefix('=')?.into()))
}
