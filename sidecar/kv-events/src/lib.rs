//! The KV events of vLLM and SGLang, from bytes to the picker's [`CacheEvent`](usher_picker::cache::CacheEvent)s. No IO.

mod decode;
mod encode;
mod error;
mod msgpack;
pub mod zmtp;

pub use decode::decode;
pub use encode::encode;
pub use error::Error;
