//! A cache's contents are inferred from the prompts that it was sent, and corrected by the events that its engine
//! publishes. Events name blocks of tokens, and the picker knows only blocks of text. A [`Tag`] joins the two without a
//! tokenizer: a request carries a few of its text hashes to the engine, which repeats them beside the blocks that it stores.

mod contents;
mod conversations;
mod event;
mod exact;
mod feed;
mod habits;
mod holders;
mod index;
mod marks;
mod mirror;
mod pauses;
mod segment;
mod tag;

pub(crate) use self::{
    contents::{Cache, Reuse},
    conversations::{Conversations, Turn},
    exact::Match,
    holders::Holders,
    index::{Hit, Overlap},
    marks::Marks,
};
pub use self::{event::*, tag::Tag};
