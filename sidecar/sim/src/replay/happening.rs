//! What can be on a run's agenda.

use std::sync::Arc;

use usher_picker::Event;
use usher_scheduler::replicas::Batch;
use usher_wire::{Report, Verdict};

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
    Gateway { replica: usize, message: Message },
}

/// Something on its way to a replica's scheduler.
pub enum Message {
    Event(Box<Event>),
    Report(Box<Report>),
    Batch(Arc<Batch>),
    Alarm,
}
