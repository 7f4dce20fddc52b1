//! What can be wrong with a feed's bytes.

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("a batch of events is malformed")]
    Malformed,
    #[error("a message is too large, or has too many parts")]
    TooLarge,
    #[error("the port does not speak ZeroMQ 3 without authentication")]
    NotZmtp,
}
