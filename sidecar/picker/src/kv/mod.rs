//! Exact knowledge of a cache, from the events that its engine publishes.
//!
//! Events name blocks of tokens, and the picker knows only blocks of text. A [`Tag`] joins the two without a tokenizer:
//! a request carries a few of its text hashes to the engine, which repeats them beside the blocks that it stores.

mod event;
mod feed;
mod marks;
mod mirror;
mod segment;
mod tag;

pub use self::{
    event::{CacheEvent, Group, News, Session, Store, Tagging, Tier},
    tag::Tag,
};
pub(crate) use self::{
    feed::{Binding, Feed},
    marks::Marks,
    mirror::{Anchor, Reach},
};
