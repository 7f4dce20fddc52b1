//! What all of ext_proc's streams share.

use std::sync::{
    Arc, Once,
    atomic::{AtomicU64, Ordering},
};

use parking_lot::Mutex;
use usher_picker::RequestId;

use super::{args::Args, grpc::Turns, upload::Budget};
use crate::{base::fault::Fault, scheduler::Scheduler};

#[derive(Debug)]
pub struct Frontend {
    pub scheduler: Arc<Scheduler>,
    pub args: Args,
    pub turns: Turns,
    pub budget: Budget,
    pub garbled: Mutex<Fault>,
    /// The warning about a gateway that hides bodies.
    pub said_blind: Once,
    origin: u64,
    serials: AtomicU64,
}

impl Frontend {
    pub fn new(scheduler: Arc<Scheduler>, args: Args) -> Arc<Self> {
        Arc::new(Self {
            scheduler,
            args,
            turns: Turns::default(),
            budget: Budget::default(),
            garbled: Mutex::new(Fault::new("reading the gateway's calls", "ext_proc")),
            said_blind: Once::new(),
            origin: fastrand::u64(..),
            serials: AtomicU64::default(),
        })
    }

    /// An id that no request of any replica has had.
    pub fn new_id(&self) -> RequestId {
        RequestId { origin: self.origin, serial: self.serials.fetch_add(1, Ordering::Relaxed) }
    }
}
