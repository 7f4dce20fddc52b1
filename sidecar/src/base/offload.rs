//! Keeps long computations from holding up the other tasks of a thread.

use std::time::Instant;

/// So many bytes are copied or fingerprinted in about a tenth of a millisecond.
const INLINE_BYTES: usize = 512 << 10;
/// [`paced`] rests this many times longer than it works.
const REST: u32 = 9;

/// Does `work` over so many `bytes`: at once if they are few, or else on a helper thread. `None` if the runtime is
/// shutting down.
pub async fn if_large<T: Send + 'static>(bytes: usize, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    if bytes <= INLINE_BYTES { Some(work()) } else { always(work).await }
}

/// Does `work` on a helper thread. `None` if the runtime is shutting down.
pub async fn always<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    tokio::task::spawn_blocking(work).await.ok()
}

/// Does `work` and then rests, so that a loop around this takes at most a tenth of its thread.
pub async fn paced(work: impl FnOnce()) {
    let started = Instant::now();
    work();
    tokio::time::sleep(started.elapsed() * REST).await;
}
