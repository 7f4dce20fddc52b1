mod impatience;
mod misses;
mod rivals;
mod waiters;

pub(crate) use self::{
    impatience::Impatience,
    misses::{ACUTE_FOR, Misses, Pressure},
    rivals::Rivals,
    waiters::{FlowId, Order, Queue, Waiter},
};
