mod catalog;
mod lookup;
mod served;

pub(crate) use self::{
    catalog::{Absent, Catalog, Serving},
    lookup::{Lookup, Parked},
};
pub use self::{
    lookup::{MODEL_REFRESH_GAP, MODEL_WAIT},
    served::ServedModels,
};
