mod impatience;
mod rivals;
mod waiters;

pub(crate) use self::{
    impatience::Impatience,
    rivals::Rivals,
    waiters::{FlowId, Order, Queue, Waiter},
};
