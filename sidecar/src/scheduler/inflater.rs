//! Inflates bodies so that no client can take more of the processor than its upload is worth.

use std::ops::ControlFlow::{Break, Continue};

use tokio::sync::Semaphore;
use usher_api::{
    Refusal,
    request::{Compression, NotInflated},
};
use usher_scheduler::{Incoming, Inflated};
use usher_wire::INSPECT_LIMIT_BYTES;

use crate::base::offload;

/// So many bodies may be in the slow lane. The last of them must still have its verdict before the filter gives up.
const SLOW_PLACES: usize = 3;

/// A body that inflates far more than text does goes through a slow lane, one at a time.
#[derive(Debug)]
pub struct Inflater {
    places: Semaphore,
    turn: Semaphore,
}

impl Default for Inflater {
    fn default() -> Self {
        Self { places: Semaphore::new(SLOW_PLACES), turn: Semaphore::new(1) }
    }
}

impl Inflater {
    /// Inflates the body and calls `read`, both on a helper thread. `None` if the runtime is shutting down.
    pub async fn read<T: Send + 'static>(
        &self,
        format: Compression,
        mut incoming: Incoming,
        read: impl FnOnce(Incoming, Result<Inflated, Refusal>) -> T + Send + 'static,
    ) -> Option<T> {
        let cheap_limit = Compression::cheap_limit(&incoming.body).min(INSPECT_LIMIT_BYTES);
        let quick = offload::always(move || match incoming.inflate(format, cheap_limit) {
            Err(NotInflated::TooLarge) if cheap_limit < INSPECT_LIMIT_BYTES => Continue((incoming, read)),
            inflated => Break(read(incoming, inflated.map_err(refusal))),
        });
        let (mut incoming, read) = match quick.await? {
            Break(done) => return Some(done),
            Continue(undone) => undone,
        };
        let Ok(_place) = self.places.try_acquire() else {
            let message = "The gateway has too many highly compressed bodies to inflate. Send this one uncompressed.";
            return Some(read(incoming, Err(Refusal::new(429, "too_compressed", message))));
        };
        let _turn = self.turn.acquire().await;
        offload::always(move || {
            let inflated = incoming.inflate(format, INSPECT_LIMIT_BYTES).map_err(refusal);
            read(incoming, inflated)
        })
        .await
    }
}

fn refusal(cause: NotInflated) -> Refusal {
    match cause {
        NotInflated::TooLarge => Refusal::too_large(),
        NotInflated::Unreadable => Refusal::unreadable_encoding(),
    }
}
