//! Restarts a crashed sidecar inside its container. If the container exited, the kubelet would take the pod out of its
//! Service, although Envoy can serve without the sidecar.

use std::time::{Duration, Instant};

use anyhow::Context as _;
use rustix::process::Signal;

use crate::base::{
    child,
    fault::Fault,
    log,
    signals::{self, Signals},
};

/// Set for the sidecar itself, which gets the same flags.
const SUPERVISED: &str = "USHER_IS_SUPERVISED";
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A sidecar that has run for this long has recovered.
const STEADY: Duration = Duration::from_secs(10);
/// The status with which usher reports a mistake in its settings. A panic or a signal gives another.
const REFUSED_TO_START: i32 = 1;

pub fn is_supervised() -> bool {
    std::env::var_os(SUPERVISED).is_some()
}

pub async fn run() -> anyhow::Result<()> {
    let mut signals = Signals::catch()?;
    let mut hangups = signals::hangups()?;
    let mut fault = Fault::new("sidecar", "usher serve");
    let mut pause = FIRST_PAUSE;
    let mut first = true;
    loop {
        let mut command = child::command(std::env::current_exe()?.as_os_str())?;
        command.args(std::env::args_os().skip(1)).env(SUPERVISED, "1");
        let mut sidecar = command.spawn().context("cannot start the sidecar")?;
        let started = Instant::now();
        let mut stopping = false;
        let status = loop {
            tokio::select! {
                status = sidecar.wait() => break status?,
                _ = signals.next() => {
                    stopping = true;
                    child::terminate(&sidecar);
                }
                _ = hangups.recv() => child::send(&sidecar, Signal::HUP),
                () = tokio::time::sleep(STEADY), if fault.is_active() => fault.clear(),
            }
        };
        if stopping {
            return Ok(());
        }
        // A new pod with wrong settings must fail, so that its rollout stops. The sidecar has said why.
        if std::mem::take(&mut first) && status.code() == Some(REFUSED_TO_START) && started.elapsed() < STEADY {
            log::flush();
            std::process::exit(REFUSED_TO_START);
        }
        fault.fail(format_args!("it ended with {status}, and is being restarted"));
        pause = if started.elapsed() >= STEADY { FIRST_PAUSE } else { (pause * 2).min(LONGEST_PAUSE) };
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            _ = signals.next() => return Ok(()),
        }
    }
}
