//! A request as it would go to a service outside the pool.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use usher_api::{
    Head,
    request::{Plan, apply},
};

#[derive(Clone)]
pub struct Parcel {
    /// The model whose overflow takes it.
    pub model: Arc<str>,
    /// Under the service's base URL.
    pub path: &'static str,
    pub body: Bytes,
    pub streams: bool,
}

impl Parcel {
    /// None if the request must stay in the pool. `names` has each overflow's name for its model, and `body` is whole.
    pub(crate) fn new(names: &BTreeMap<String, String>, head: &Head, plan: &Plan, body: &[u8]) -> Option<Self> {
        let (model, name) = names.get_key_value(plan.model.as_deref()?)?;
        let (path, edits) = plan.for_overflow(head, name)?;
        let mut body = body.to_vec();
        apply(&mut body, &edits);
        Some(Self { model: model.as_str().into(), path, body: body.into(), streams: plan.streams })
    }
}

/// Without the body.
impl std::fmt::Debug for Parcel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Parcel").field("model", &self.model).field("path", &self.path).finish_non_exhaustive()
    }
}
