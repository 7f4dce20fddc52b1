//! The identity of one endpoint's state.

/// Names one incarnation of an endpoint, so that a late report cannot touch its successor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct EndpointId(pub u64);

impl EndpointId {
    pub const NONE: Self = Self(0);
}

/// Names the endpoints that serve one base model. Those that only prefill it are the next family.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct FamilyId(pub usize);

impl FamilyId {
    pub fn decoders(self) -> Self {
        Self(self.0 & !1)
    }

    pub fn prefillers(self) -> Self {
        Self(self.0 | 1)
    }
}
