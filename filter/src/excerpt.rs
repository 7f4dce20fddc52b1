//! What the sidecar is sent of a request's body.

use usher_api::request::{Abridger, Omissions};

use crate::{ContextId, Host};

/// The sidecar reads a smaller body in less time than the filter would take to abridge it. A larger one is abridged in
/// steps of at least this size.
const STEP_BYTES: usize = 64 << 10;

#[derive(Debug, Default)]
pub enum Excerpt {
    #[default]
    NotBegun,
    Abridging(Box<Abridger>),
    /// The body is no JSON, or would not get much shorter.
    Whole,
}

impl Excerpt {
    /// Envoy now holds so many bytes of the body.
    pub fn follow(&mut self, host: &mut impl Host, context: ContextId, buffered: usize, is_whole: bool) {
        if matches!(self, Self::NotBegun) && buffered >= STEP_BYTES {
            *self = Self::Abridging(Box::default());
        }
        if let Self::Abridging(abridger) = self
            && (is_whole || buffered >= abridger.position() + STEP_BYTES)
            && abridger.read(&host.request_body(context, abridger.position()..buffered), is_whole).is_none()
        {
            *self = Self::Whole;
        }
    }

    /// `None` if the body is to go as it is.
    pub fn finish(mut self, host: &mut impl Host, context: ContextId, buffered: usize) -> Option<(Vec<u8>, Omissions)> {
        self.follow(host, context, buffered, true);
        if let Self::Abridging(abridger) = self { Some(abridger.finish()) } else { None }
    }

    pub fn bytes(&self) -> u64 {
        if let Self::Abridging(abridger) = self { abridger.bytes() as u64 } else { 0 }
    }
}
