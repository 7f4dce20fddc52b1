//! Where a page of metrics has one of the things that usher reads.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantity {
    Waiting,
    Running,
    /// The requests that those two leave out.
    AlsoWaiting,
    AlsoRunning,
    KvUsage,
    KvTokens,
    BlockSize,
    Blocks,
    UsedBlocks,
    LoraInfo,
    /// 0 for an engine that sleeps.
    Awake,
    /// 1 if it is on.
    PrefixCaching,
    Started,
    GeneratedTokens,
    PrefilledTokens,
    PrefillSeconds,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gauge {
    pub quantity: Quantity,
    /// Without the engine's prefix.
    pub name: &'static str,
    /// A label that the series must have, and its value.
    pub matcher: Option<(&'static str, &'static str)>,
    /// The label that holds the number, if the sample's value does not.
    pub label: Option<&'static str>,
    /// Whether each rank's series has the sum over all ranks.
    pub is_total: bool,
}

pub(super) const fn gauge(quantity: Quantity, name: &'static str) -> Gauge {
    Gauge { quantity, name, matcher: None, label: None, is_total: false }
}

impl Gauge {
    pub(super) const fn with(self, label: &'static str, value: &'static str) -> Self {
        Self { matcher: Some((label, value)), ..self }
    }

    pub(super) const fn in_label(self, label: &'static str) -> Self {
        Self { label: Some(label), ..self }
    }

    pub(super) const fn over_all_ranks(self) -> Self {
        Self { is_total: true, ..self }
    }
}

impl Quantity {
    /// Whether a real server could mean this value. NaN, a negative count and a percentage are all unknown.
    pub fn is_plausible(self, value: f64) -> bool {
        let range = match self {
            Self::Waiting | Self::Running | Self::AlsoWaiting | Self::AlsoRunning => 0.0..=1e7,
            Self::UsedBlocks => 0.0..=1e12,
            Self::KvUsage | Self::Awake | Self::PrefixCaching => 0.0..=1.01,
            Self::KvTokens | Self::BlockSize | Self::Blocks => 1.0..=1e12,
            Self::Started | Self::GeneratedTokens | Self::PrefilledTokens | Self::PrefillSeconds => 0.0..=1e18,
            Self::LoraInfo => 0.0..=f64::MAX,
        };
        range.contains(&value)
    }
}
