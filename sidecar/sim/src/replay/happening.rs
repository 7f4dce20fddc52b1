//! What can be on a run's agenda.

use usher_picker::{Event, cache::Tag};

use super::setup::Change;

pub enum Happening {
    Send { client: usize, turn: usize },
    Retry { call: usize },
    Timeout { flight: usize },
    Verdict { flight: usize, verdict: Verdict },
    Connect { flight: usize },
    ConnectFailed { flight: usize },
    ReachEngine { flight: usize },
    Transferred { flight: usize },
    StepEnd { pod: usize, rank: usize, boots: u32 },
    Scrape { replica: usize, pod: usize },
    Change(Change),
    Gateway(Message),
}

pub enum Verdict {
    /// Best first. With none, Envoy chooses.
    Route {
        pods: Vec<usize>,
        pin: Option<u16>,
        tag: Option<Tag>,
        prefiller: Option<Prefiller>,
    },
    Refuse {
        status: u16,
    },
}

#[derive(Clone, Copy)]
pub struct Prefiller {
    pub pod: usize,
    pub pin: Option<u16>,
}

/// Something on its way to a replica's picker.
pub enum Message {
    Input { replica: usize, input: Event },
    Alarm { replica: usize },
}
