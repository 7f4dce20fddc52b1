//! `--record-trace`: gives each served request to the recorder.

use std::{path::Path, sync::Arc};

use parking_lot::Mutex;
use usher_picker::{Ending, RequestId};
use usher_scheduler::{Finish, RequestState};

use crate::{observe::recorder::Recorder, scheduler::Observer};

/// Dropping it completes the file, although the scheduler lives on.
#[derive(Debug)]
pub struct Recording(Arc<Slot>);

#[derive(Debug)]
struct Slot(Mutex<Option<Recorder>>);

impl Recording {
    pub fn start(path: &Path) -> anyhow::Result<Self> {
        Ok(Self(Arc::new(Slot(Mutex::new(Some(Recorder::create(path)?))))))
    }

    pub fn observer(&self) -> Arc<dyn Observer> {
        self.0.clone()
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        let recorder = self.0.0.lock().take();
        drop(recorder);
    }
}

impl Observer for Slot {
    fn finished(&self, _: RequestId, tracked: &RequestState, Finish { outcome, .. }: &Finish) {
        if let Some(recorder) = self.0.lock().as_ref().filter(|_| outcome.ending == Ending::Served) {
            recorder.record(tracked.arrived, &tracked.request, outcome.usage, outcome.estimated_output_tokens);
        }
    }
}
