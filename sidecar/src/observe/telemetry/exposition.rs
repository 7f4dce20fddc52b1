//! A page of metrics in the making. Samples of one name and equal labels add up, so none can appear twice.

use std::collections::BTreeMap;

use prometheus::{
    TextEncoder,
    proto::{self, MetricType},
};

use super::histogram::Histogram;

pub type Labels<'a> = &'a [(&'static str, &'a str)];

#[derive(Debug, Default)]
pub struct Exposition {
    families: BTreeMap<String, Family>,
}

#[derive(Debug)]
struct Family {
    kind: MetricType,
    help: &'static str,
    samples: BTreeMap<Vec<(&'static str, String)>, Sample>,
}

#[derive(Debug, Default)]
struct Sample {
    value: f64,
    histogram: Option<Histogram>,
}

impl Exposition {
    pub fn counter(&mut self, name: &str, labels: Labels, value: u64, help: &'static str) {
        self.sample(MetricType::COUNTER, name, labels, help).value += value as f64;
    }

    /// An unknown value has no series.
    pub fn gauge(&mut self, name: &str, labels: Labels, value: impl Into<Option<f64>>, help: &'static str) {
        if let Some(value) = value.into() {
            self.sample(MetricType::GAUGE, name, labels, help).value += value;
        }
    }

    pub fn histogram(&mut self, name: &str, labels: Labels, histogram: &Histogram, help: &'static str) {
        match &mut self.sample(MetricType::HISTOGRAM, name, labels, help).histogram {
            Some(earlier) => earlier.merge(histogram),
            none => *none = Some(histogram.clone()),
        }
    }

    pub fn text(self) -> String {
        let mut text = String::new();
        for (name, Family { kind, help, samples }) in self.families {
            let mut family = proto::MetricFamily::default();
            family.set_name(name);
            family.set_help(help.into());
            family.set_field_type(kind);
            family.set_metric(samples.into_iter().map(|(labels, sample)| metric(kind, labels, &sample)).collect());
            // Encoding fails only for a family without a name or without samples.
            let _ = TextEncoder::new().encode_utf8(&[family], &mut text);
        }
        text
    }

    fn sample(&mut self, kind: MetricType, name: &str, labels: Labels, help: &'static str) -> &mut Sample {
        let family = self.families.entry(name.into()).or_insert(Family { kind, help, samples: BTreeMap::new() });
        family.samples.entry(labels.iter().map(|&(name, value)| (name, value.into())).collect()).or_default()
    }
}

fn metric(kind: MetricType, labels: Vec<(&str, String)>, sample: &Sample) -> proto::Metric {
    let pair = |(name, value): (&str, String)| {
        let mut pair = proto::LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value);
        pair
    };
    let mut metric = proto::Metric::from_label(labels.into_iter().map(pair).collect());
    if let Some(histogram) = &sample.histogram {
        metric.set_histogram(distribution(histogram));
    } else if kind == MetricType::COUNTER {
        let mut counter = proto::Counter::default();
        counter.set_value(sample.value);
        metric.set_counter(counter);
    } else {
        let mut gauge = proto::Gauge::default();
        gauge.set_value(sample.value);
        metric.set_gauge(gauge);
    }
    metric
}

fn distribution(histogram: &Histogram) -> proto::Histogram {
    let bucket = |(bound, count)| {
        let mut bucket = proto::Bucket::default();
        bucket.set_upper_bound(bound);
        bucket.set_cumulative_count(count);
        bucket
    };
    let mut distribution = proto::Histogram::default();
    distribution.set_bucket(histogram.buckets().map(bucket).collect());
    distribution.set_sample_count(histogram.count());
    distribution.set_sample_sum(histogram.sum());
    distribution
}
