mod episode;
mod retries;
mod run;
mod state;

pub use self::state::ServerChange;
pub(crate) use self::{
    episode::Peers,
    retries::{Attempt, Retries},
    state::{Failure, Health},
};
