//! How real model servers differ from one reference engine behind an honest metrics page, and how they fail.

use std::time::Duration;

use usher_picker::Role;

use crate::{
    content::mix,
    engine::{Engine, Hardware, Limits},
};

/// Of Llama 3.1 8B, at 16 bits.
const KV_BYTES_PER_TOKEN: f64 = 131_072.0;

/// The default is the reference engine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Server {
    /// The number that is the name of its model.
    pub model: u8,
    /// Of each rank.
    pub hardware: Hardware,
    pub limits: Limits,
    /// How many data-parallel engines share the port. At least one.
    pub ranks: u32,
    /// What a request takes before it reaches an engine, at any load: a download, a guard model or a proxy.
    pub delay: Duration,
    /// Whether a stream begins before its prefill.
    pub opens_early: bool,
    pub page: Page,
    pub role: Role,
    /// How many gigabytes of KV cache it sends or receives in a second.
    pub link_speed: f64,
}

impl Default for Server {
    fn default() -> Self {
        Hardware::default().into()
    }
}

impl From<Hardware> for Server {
    fn from(hardware: Hardware) -> Self {
        Self {
            hardware,
            model: 0,
            limits: Limits::default(),
            ranks: 1,
            delay: Duration::ZERO,
            opens_early: false,
            page: Page::default(),
            role: Role::default(),
            link_speed: Self::USUAL_LINK_SPEED,
        }
    }
}

impl Server {
    pub const USUAL_LINK_SPEED: f64 = 12.0;
    /// What a transfer takes beside its time on the link.
    pub const TRANSFER_DELAY: Duration = Duration::from_millis(25);

    pub fn engines(&self, seed: u64) -> impl Iterator<Item = Engine> {
        (0..self.ranks.max(1)).map(move |rank| Engine::new(self.hardware, self.limits, mix(seed, rank.into())))
    }

    /// How long the cache of so many tokens takes on its link.
    pub fn time_on_link(&self, tokens: u32) -> Duration {
        Duration::from_secs_f64(f64::from(tokens) * KV_BYTES_PER_TOKEN / (self.link_speed * 1e9))
    }

    /// The rank that vLLM would give a request to, from each rank's waiting and running requests.
    pub fn least_loaded_rank(loads: impl Iterator<Item = (u32, u32)>) -> usize {
        loads.enumerate().min_by_key(|(_, (waiting, running))| 4 * waiting + running).map_or(0, |(rank, _)| rank)
    }
}

/// What a server's metrics page shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Page {
    /// Gauges and counters, as they are.
    #[default]
    Full,
    /// Only the waiting and running requests.
    Counts,
    Absent,
    /// All is as it was this long ago.
    Stale(Duration),
    /// The page never changes: five requests wait and two run.
    Stuck,
    /// The KV cache always reads as full.
    StuckKv,
}

/// What is wrong with a server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// This share of the requests get this status at once.
    Status { status: u16, share: f64 },
    /// Each response is a 200 that holds only an error event.
    ErrorEvent,
    /// Each response breaks off at its first token.
    Reset,
    /// The engine's process is stopped. The server takes requests, and its page shows the last values.
    Hang,
    /// The whole server is stopped, so its page hangs too.
    Freeze,
    /// The engine has dropped its cache and parks requests, and its page says so.
    Sleep,
    /// The process is gone, and its port refuses connections.
    Crash,
    /// The host is gone: nothing answers, and connecting times out.
    Vanish,
}
