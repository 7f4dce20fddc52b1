//! The series that the parser looks for: those that the operator names, and those of every known engine.

use usher_api::engines::{ENGINES, Engine, Gauge, Quantity};

use crate::sources::scrape::spec::{Config, Spec};

/// How the values of several engines on one page become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combine {
    Sum,
    Mean,
    Max,
    /// Each has the sum already.
    Total,
}

/// One place where a quantity may be found.
#[derive(Clone, Debug)]
pub struct Source {
    pub quantity: Quantity,
    pub spec: Spec,
    /// The label that holds the number, if the sample's value does not.
    pub label: Option<&'static str>,
    pub combine: Combine,
    /// The label that numbers the ranks, if a request can choose among them.
    pub rank_label: Option<&'static str>,
}

/// Every source, best first. A quantity comes from the first one that a page has, so two names never add up.
pub fn all(config: &Config) -> Vec<Source> {
    let configured = [
        (Quantity::Waiting, &config.waiting),
        (Quantity::Running, &config.running),
        (Quantity::KvUsage, &config.kv_usage),
        (Quantity::KvTokens, &config.kv_tokens),
        (Quantity::BlockSize, &config.kv_block_size),
        (Quantity::Blocks, &config.kv_blocks),
        (Quantity::LoraInfo, &config.lora_info),
    ];
    let mut sources: Vec<_> =
        configured.into_iter().filter_map(|(quantity, spec)| Some(Source::new(quantity, spec.clone()?))).collect();
    let mut disabled: Vec<_> = sources.iter().filter(|it| it.spec.name.is_empty()).map(|it| it.quantity).collect();
    let built_in = ENGINES.iter().flat_map(|engine| engine.gauges.iter().map(|gauge| Source::of(engine, gauge)));
    sources.extend(built_in.flat_map(Source::spellings));
    sources.push(Source::new(Quantity::Started, Spec { name: "process_start_time_seconds".into(), labels: vec![] }));

    // A value that is left unknown is not worked out from others, and the operator's own blocks beat a built-in size.
    disabled.extend(disabled.contains(&Quantity::KvUsage).then_some(Quantity::UsedBlocks));
    if config.kv_blocks.is_some() || config.kv_block_size.is_some() {
        sources.retain(|source| source.quantity != Quantity::KvTokens || source.label.is_none());
    }
    disabled.extend(config.waiting.as_ref().and(Some(Quantity::AlsoWaiting)));
    disabled.extend(config.running.as_ref().and(Some(Quantity::AlsoRunning)));
    sources.retain(|source| !disabled.contains(&source.quantity));
    sources
}

impl Source {
    fn new(quantity: Quantity, spec: Spec) -> Self {
        let combine = match quantity {
            Quantity::KvUsage | Quantity::Awake => Combine::Mean,
            Quantity::BlockSize | Quantity::LoraInfo | Quantity::Started | Quantity::PrefixCaching => Combine::Max,
            _ => Combine::Sum,
        };
        let engine = ENGINES.iter().find(|engine| spec.name.starts_with(engine.prefix.trim_end_matches(':')));
        Self { quantity, label: None, combine, rank_label: engine.and_then(|engine| engine.rank_label), spec }
    }

    fn of(engine: &Engine, gauge: &Gauge) -> Self {
        let labels = gauge.matcher.iter().map(|&(label, value)| (label.into(), value.into())).collect();
        let source = Self::new(gauge.quantity, Spec { name: [engine.prefix, gauge.name].concat(), labels });
        Self { label: gauge.label, combine: if gauge.is_total { Combine::Total } else { source.combine }, ..source }
    }

    /// Aggregators and some client libraries turn the colon into an underscore.
    fn spellings(self) -> impl Iterator<Item = Self> {
        let spec = Spec { name: self.spec.name.replace(':', "_"), ..self.spec.clone() };
        let underscored = (spec != self.spec).then_some(Self { spec, ..self });
        std::iter::once(self).chain(underscored)
    }
}
