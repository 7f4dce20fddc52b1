//! `usher serve`: runs the sidecar until it is told to stop.

mod args;
mod ceilings;
mod checks;
mod config;
mod config_file;
mod departed;
mod disaggregation;
mod envoy_ready;
mod objective;
mod pool;
mod pools;
mod reload;
mod rules;
mod sidecar;
mod supervise;
mod tenants;

pub use self::{
    args::{Args, Options},
    sidecar::Sidecar,
};
use crate::{
    base::signals::{self, Signals, Stop},
    envoy::Dir,
};

pub async fn run(args: Args) -> anyhow::Result<()> {
    if args.supervise && !supervise::is_supervised() {
        return supervise::run().await;
    }
    let mut signals = Signals::catch()?;
    let _hangups = signals::hangups()?;
    let dir = args.dir.as_deref().map(Dir::open).transpose()?;
    let mut sidecar = Sidecar::start(
        dir,
        Some(&args.extproc),
        &args.source,
        &args.options,
        args.options.usage_place(args.dir.as_deref()),
    )
    .await?;
    sidecar.open();
    let stop = tokio::select! {
        stop = signals.next() => stop,
        error = sidecar.failure() => return Err(error),
    };
    if stop == Stop::Terminate {
        sidecar.leave();
        tokio::select! {
            _ = tokio::time::timeout(args.drain_timeout, sidecar.idle()) => {}
            _ = signals.next() => {}
        }
    }
    tokio::select! {
        () = sidecar.close() => {}
        _ = signals.next() => {}
    }
    Ok(())
}
