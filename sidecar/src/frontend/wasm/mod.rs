//! The front end for the wasm filter: HTTP on a Unix socket.

mod frontend;
mod server;
mod session;
mod sessions;
mod stream;
#[cfg(test)]
mod tests;

pub use self::{
    frontend::Frontend,
    server::{bind, serve},
};
