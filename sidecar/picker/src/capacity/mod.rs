mod gauges;
mod load;
mod slots;

pub(crate) use self::{
    gauges::{Gauges, Tracked},
    load::*,
};
