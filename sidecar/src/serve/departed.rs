//! Keeps the models that have lost their pods across a restart. Nothing else would show that they exist.

use std::{collections::BTreeMap, convert::Infallible, fs, sync::Arc};

use serde_json::json;
use usher_picker::Event;

use crate::{
    base::fault::Fault,
    envoy::{Dir, replace},
    scheduler::Scheduler,
};

/// Tells the scheduler what an earlier sidecar saved. The future saves each change.
pub fn keep(scheduler: Arc<Scheduler>, dir: &Dir) -> impl Future<Output = Infallible> + use<> {
    let path = dir.root.join("departed-models.json");
    let mut saved: BTreeMap<_, _> =
        fs::read(&path).ok().and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default();
    scheduler.tell(Event::DepartedModels(saved.clone()));
    async move {
        let mut fault = Fault::new("saving the models that have no pod", path.display());
        let mut settings = scheduler.settings();
        while settings.changed().await.is_ok() {
            let departed = scheduler.update(|state| state.picker().departed_models());
            if departed != saved && fault.observe(replace(&path, json!(departed).to_string())).is_some() {
                saved = departed;
            }
        }
        std::future::pending().await
    }
}
