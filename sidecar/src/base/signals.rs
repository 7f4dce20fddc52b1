//! The signals that ask usher to stop, or to read its config file again.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// Ctrl-C: a person is waiting.
    Interrupt,
    /// SIGTERM: a load balancer may still be sending traffic.
    Terminate,
}

#[derive(Debug)]
pub struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    /// From now on those signals no longer end the process by themselves.
    pub fn catch() -> io::Result<Self> {
        Ok(Self { interrupt: signal(SignalKind::interrupt())?, terminate: signal(SignalKind::terminate())? })
    }

    pub async fn next(&mut self) -> Stop {
        tokio::select! {
            _ = self.interrupt.recv() => Stop::Interrupt,
            _ = self.terminate.recv() => Stop::Terminate,
        }
    }
}

/// From now on SIGHUP no longer ends the process, even once this is dropped.
pub fn hangups() -> io::Result<Signal> {
    signal(SignalKind::hangup())
}
