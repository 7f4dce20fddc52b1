//! The two ways in for requests. A front end translates its protocol into the scheduler's operations, and decides
//! nothing.

pub mod extproc;
pub mod wasm;
