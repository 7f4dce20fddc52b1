//! Child processes that end when usher does, even if it is killed.

use std::{
    ffi::{OsStr, OsString},
    os::unix::process::CommandExt as _,
    process::Stdio,
};

use anyhow::{Context as _, anyhow, ensure};
use rustix::process::{Pid, Signal, getppid, kill_process, set_parent_process_death_signal};
use tokio::process::{Child, Command};

/// The hidden command that stands between usher and its child for a moment. Asking the kernel to kill a child with its
/// parent must be done in the child, and to do it between fork and exec would take unsafe code.
#[derive(Debug, clap::Args)]
pub struct Args {
    parent: i32,
    program: OsString,
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(getppid() == Pid::from_raw(args.parent), "usher ended before its child started");
    let error = std::process::Command::new(&args.program).args(&args.arguments).exec();
    Err(anyhow!("cannot run {}: {error}", args.program.display()))
}

/// A command for `program`, to be spawned from the main thread. The child is in a process group of its own, so that
/// Ctrl-C reaches usher alone and usher decides the order of stopping.
pub fn command(program: &OsStr) -> anyhow::Result<Command> {
    let mut command = Command::new(std::env::current_exe().context("cannot find this program's own file")?);
    command.arg("tethered").arg(std::process::id().to_string()).arg("--").arg(program);
    command.stdin(Stdio::null()).process_group(0).kill_on_drop(true);
    Ok(command)
}

/// Sends SIGTERM, if the child is still there.
pub fn terminate(child: &Child) {
    send(child, Signal::TERM);
}

pub fn send(child: &Child, signal: Signal) {
    if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
        let _ = kill_process(pid, signal);
    }
}
