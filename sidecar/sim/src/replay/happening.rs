//! What can be on a run's agenda.

use usher_picker::Event;

pub enum Happening {
    Send { client: usize, turn: usize },
    Verdict { flight: usize, verdict: Verdict },
    ReachEngine { flight: usize },
    StepEnd { pod: usize },
    Scrape { replica: usize, pod: usize },
    Gateway(Message),
}

pub enum Verdict {
    Route { pod: usize },
    Refuse,
}

/// Something on its way to a replica's picker.
pub enum Message {
    Event { replica: usize, event: Event },
    Alarm { replica: usize },
}
