mod blame;
mod demand;
mod estimates;
mod fleet;
mod in_flight;
mod learning;
mod numbering;
mod placement;
mod rank;
mod state;
mod view;

pub use self::view::{CacheView, EndpointView, EngineView};
pub(crate) use self::{
    demand::Demand,
    estimates::{Estimates, Lessons, Size},
    fleet::Fleet,
    in_flight::{InFlight, Kind, Source, Tie},
    rank::Rank,
    state::Server,
};
