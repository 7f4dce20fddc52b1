//! All the filter VMs that call this sidecar, and which of them have died.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use usher_wire::{HEARTBEAT_PERIOD, Heartbeat};

use super::session::Session;
use crate::scheduler::Scheduler;

/// A VM that is silent for this long is gone. A request's own age never ends it.
const SILENCE: Duration = HEARTBEAT_PERIOD.saturating_mul(4);
/// For so long it is remembered which of a silent VM's requests have been counted, in case the VM was only frozen.
const MEMORY: Duration = Duration::from_secs(3600);
/// Long enough to have heard from every VM that is alive.
const ROLL_CALL: Duration = HEARTBEAT_PERIOD.saturating_mul(2);

#[derive(Debug, Default)]
pub struct Sessions {
    by_vm: HashMap<u64, Session>,
    last_sweep: Option<Instant>,
    /// Since when the newest generation has had fewer VMs than it started.
    short_since: Option<(u64, Instant)>,
}

impl Sessions {
    pub fn of(&mut self, vm: u64, now: Instant) -> &mut Session {
        self.by_vm.entry(vm).or_insert_with(|| Session::new(vm, now))
    }

    pub fn are_silent(&self) -> bool {
        self.by_vm.values().all(|session| session.is_silent)
    }

    /// Releases the requests of silent VMs. Returns the generation of the filter if one of its VMs has died while
    /// others live, which is how a trap looks. When Envoy itself stops, they all fall silent together.
    pub fn sweep(&mut self, scheduler: &Scheduler, now: Instant) -> Option<u64> {
        // After the sidecar was frozen, every VM seems silent.
        if self.last_sweep.replace(now).is_some_and(|last| now - last > ROLL_CALL) {
            self.by_vm.values_mut().filter(|session| !session.is_silent).for_each(|session| session.last_heard = now);
        }
        self.by_vm.retain(|_, session| now - session.last_heard < MEMORY);
        let falls_silent = |session: &&mut Session| !session.is_silent && now - session.last_heard >= SILENCE;
        self.by_vm.values_mut().filter(falls_silent).for_each(|session| session.fall_silent(scheduler, now));

        let heard = || self.by_vm.values().filter(|vm| now - vm.last_heard < ROLL_CALL).filter_map(|vm| vm.heartbeat);
        let newest = heard().max_by_key(|heartbeat| (heartbeat.generation, heartbeat.siblings));
        let short = |newest: &Heartbeat| {
            heard().filter(|heartbeat| heartbeat.generation == newest.generation).count() < newest.siblings as usize
        };
        let generation = newest.filter(short).map(|newest| newest.generation);
        self.short_since.take_if(|(short, _)| Some(*short) != generation);
        let (generation, since) = *self.short_since.get_or_insert((generation?, now));
        (now - since >= ROLL_CALL).then_some(generation)
    }
}
