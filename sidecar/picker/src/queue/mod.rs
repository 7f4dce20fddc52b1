mod impatience;
mod waiters;

pub(crate) use self::{
    impatience::Impatience,
    waiters::{FlowId, Order, Queue, Waiter},
};
