//! The reader's shell, in a copy of the checkout. So that tests do not meet, its 127.0.0.1 is a loopback IP of its own.

use std::{
    fs,
    io::Write as _,
    net::IpAddr,
    os::unix::{fs::symlink, process::CommandExt as _},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;
use usher_harness::{control_plane::pod_addresses, eventually, root, tool, usher_path};

/// usher's default ports, by the variables that move them.
const PORTS: [(&str, u16); 4] =
    [("USHER_LISTEN", 8080), ("USHER_METRICS_LISTEN", 9090), ("USHER_DEBUG_LISTEN", 9091), ("USHER_ENVOY_ADMIN", 9901)];

pub struct Terminal {
    pub ip: IpAddr,
    shell: Child,
    commands: usize,
    home: TempDir,
}

impl Terminal {
    pub fn open(kubeconfig: Option<&Path>) -> Self {
        Self::at(pod_addresses(1)[0].ip(), kubeconfig)
    }

    pub fn at(ip: IpAddr, kubeconfig: Option<&Path>) -> Self {
        let home = TempDir::new().unwrap();
        for name in ["deploy", "envoy", "LICENSE"] {
            symlink(root().join(name), home.path().join(name)).unwrap();
        }
        let bin = home.path().join("bin");
        fs::create_dir(&bin).unwrap();
        symlink(usher_path(), bin.join("usher")).unwrap();
        for name in ["envoy", "helm", "kubectl", "curl", "jq"] {
            symlink(tool(name), bin.join(name)).unwrap();
        }
        let mut shell = Command::new("bash");
        shell.current_dir(&home).process_group(0).stdin(Stdio::piped()).stderr(Stdio::null()).env_clear();
        shell.env("PATH", format!("{}:{}", bin.display(), std::env::var("PATH").unwrap()));
        shell.env("HOME", home.path()).env("TMPDIR", home.path());
        shell.env("KUBECONFIG", kubeconfig.unwrap_or("/dev/null".as_ref()));
        shell.envs(PORTS.map(|(variable, port)| (variable, format!("{ip}:{port}"))));
        shell.env("USHER_DEBUG_URL", format!("http://{ip}:9091"));
        // On a busy machine a pick may take long.
        shell.env("USHER_PICK_TIMEOUT", "60s");
        Self { ip, shell: shell.spawn().unwrap(), commands: 0, home }
    }

    pub fn save(&self, name: &str, content: &str) {
        fs::write(self.home.path().join(name), self.moved(content)).unwrap();
    }

    /// Returns whether the command succeeded, and its number.
    pub async fn run(&mut self, command: &str) -> (bool, usize) {
        self.commands += 1;
        let [output, status] = ["output", "status"].map(|kind| self.file(kind, self.commands));
        let command = self.moved(command);
        let line = format!("{{ {command}\n}} </dev/null &>{}; echo $? >{}\n", output.display(), status.display());
        self.shell.stdin.as_ref().unwrap().write_all(line.as_bytes()).unwrap();
        let ended = async || fs::read_to_string(&status).ok().filter(|status| status.ends_with('\n'));
        (eventually(&command, ended).await == "0\n", self.commands)
    }

    /// What a command has printed so far, as its reader would see it.
    pub fn output(&self, number: usize) -> String {
        let output = fs::read_to_string(self.file("output", number)).unwrap_or_default();
        output.replace(&self.ip.to_string(), "127.0.0.1")
    }

    fn moved(&self, text: &str) -> String {
        let folder = self.home.path().join("usher");
        text.replace("127.0.0.1", &self.ip.to_string()).replace("/tmp/usher", folder.to_str().unwrap())
    }

    fn file(&self, kind: &str, number: usize) -> PathBuf {
        self.home.path().join(format!("{kind}-{number}"))
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.shell), Signal::KILL);
        let _ = self.shell.wait();
        if std::thread::panicking() {
            let mut outputs: Vec<_> = (1..=self.commands).map(|number| self.output(number)).collect();
            outputs.dedup();
            let last = outputs.split_off(outputs.len().saturating_sub(20));
            eprintln!("--- the terminal ---\n{}", last.concat());
        }
    }
}
