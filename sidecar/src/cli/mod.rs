//! The command line, and a module for each command but `serve` and `init`.

mod base_url;
mod debug_url;
#[cfg(feature = "simulator")]
mod demo;
mod doctor;
mod drain;
mod gateway;
mod go_picker;
mod key;
#[cfg(feature = "simulator")]
mod profile;
#[cfg(test)]
mod reference;
#[cfg(feature = "simulator")]
mod sim_server;
#[cfg(feature = "simulator")]
mod simulate;
mod snapshot;
mod status;
mod terminal;
mod usage;

use std::{env, process::ExitCode};

use clap::{Arg, CommandFactory as _, FromArgMatches as _, Parser, Subcommand, error::ErrorKind};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{
    base::{child, flags, log, panic},
    envoy::init,
    serve,
};

/// Picks the best model-server pod for each LLM request, from inside stock Envoy
#[derive(Debug, Parser)]
#[command(name = "usher", version, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    log: log::Args,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run a gateway on simulated model servers, with traffic
    #[cfg(feature = "simulator")]
    Demo(Box<demo::Args>),
    /// Run Envoy and the sidecar together, on loopback unless told otherwise
    Gateway(Box<gateway::Args>),
    /// Write Envoy's configuration and the filter module to a folder
    Init(Box<init::Args>),
    /// Run the sidecar
    Serve(Box<serve::Args>),
    Drain(drain::Args),
    Status(status::Args),
    Doctor(doctor::Args),
    Usage(usage::Args),
    Key(key::Args),
    /// Write one JSON summary of the metrics of many components
    Snapshot(Box<snapshot::Args>),
    /// Replay a trace against a modelled pool
    #[cfg(feature = "simulator")]
    Simulate(Box<simulate::Args>),
    /// Time a model server, and write a profile of it for the simulator
    #[cfg(feature = "simulator")]
    Profile(Box<profile::Args>),
    /// Run one simulated OpenAI-compatible model server
    #[cfg(feature = "simulator")]
    SimServer(Box<sim_server::Args>),
    #[command(hide = true)]
    Tethered(child::Args),
}

pub fn main() -> ExitCode {
    let variable = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
    let line = go_picker::translate(env::args_os().collect(), variable)
        .unwrap_or_else(|error| clap::Error::raw(ErrorKind::InvalidValue, format!("{error:#}\n")).exit());
    let cli =
        Cli::from_arg_matches(&definition().get_matches_from(line.arguments)).unwrap_or_else(|error| error.exit());
    log::start(cli.log);
    panic::exit_on_panic();
    line.notes.iter().for_each(|note| tracing::info!("{note}"));
    let status = run(cli).unwrap_or_else(|error| {
        tracing::error!("{error:#}");
        ExitCode::FAILURE
    });
    log::flush();
    status
}

fn run(Cli { command, log }: Cli) -> anyhow::Result<ExitCode> {
    // Each stream and each pod takes descriptors, in Envoy too, and the usual soft limit is 1,024.
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        match command {
            #[cfg(feature = "simulator")]
            Command::Demo(args) => demo::run(*args, log.log_format).await,
            Command::Gateway(args) => gateway::run(*args, log.log_format).await,
            Command::Init(args) => init::run(&args).await,
            Command::Serve(args) => serve::run(*args).await,
            Command::Drain(args) => drain::run(args).await,
            Command::Status(args) => status::run(args).await,
            Command::Doctor(args) => return doctor::run(args).await,
            Command::Usage(args) => usage::run(args).await,
            Command::Key(args) => key::run(args),
            Command::Snapshot(args) => snapshot::run(*args).await,
            #[cfg(feature = "simulator")]
            Command::Simulate(args) => simulate::run(*args).await,
            #[cfg(feature = "simulator")]
            Command::SimServer(args) => sim_server::run(*args).await,
            #[cfg(feature = "simulator")]
            Command::Profile(args) => profile::run(*args).await,
            Command::Tethered(args) => child::run(&args),
        }
        .map(|()| ExitCode::SUCCESS)
    });
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

fn definition() -> clap::Command {
    let on_loopback = |command: clap::Command| {
        command
            .mut_arg("listen", |flag| flag.default_value("127.0.0.1:8080"))
            .mut_arg("metrics_listen", |flag| flag.default_value("127.0.0.1:9090"))
    };
    Cli::command()
        .mut_subcommands(
            |command| if matches!(command.get_name(), "gateway" | "demo") { on_loopback(command) } else { command },
        )
        .mut_args(with_variable)
        .mut_subcommands(|command| command.mut_args(with_variable))
}

/// A variable that is set but empty counts as not set.
fn with_variable(flag: Arg) -> Arg {
    match flag.get_long().map(flags::variable_name).filter(|name| env::var_os(name).is_none_or(|set| !set.is_empty())) {
        // A value may be a password.
        Some(variable) => flag.env(variable).hide_env_values(true),
        None => flag,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_flags_are_consistent() {
        super::definition().debug_assert();
    }
}
