//! What is written is read back, whatever lies around it.

#![allow(clippy::unwrap_used, clippy::expect_used)]

use proptest::{collection::vec, option, prelude::*, sample::select, test_runner::RngSeed};
use usher_promtext::{Sample, samples, samples_named, types};

/// A sample that owns its text. The value is text too, so that NaN equals itself.
#[derive(Clone, Debug, PartialEq)]
struct Line {
    name: String,
    labels: Vec<(String, String)>,
    value: String,
    timestamp_ms: Option<i64>,
}

impl From<Sample<'_>> for Line {
    fn from(sample: Sample<'_>) -> Self {
        Self {
            name: sample.name.into(),
            labels: sample.labels.iter().map(|(name, value)| (name.into(), value.into())).collect(),
            value: format!("{:?}", sample.value),
            timestamp_ms: sample.timestamp_ms,
        }
    }
}

impl Line {
    /// `gap` goes wherever the format allows blanks.
    fn write(&self, gap: &str, trailing_comma: bool) -> String {
        let escape = |value: &str| value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
        let pairs: Vec<_> = self
            .labels
            .iter()
            .map(|(name, value)| format!("{gap}{name}{gap}={gap}\"{}\"{gap}", escape(value)))
            .collect();
        let comma = if trailing_comma { "," } else { "" };
        let labels = if pairs.is_empty() { String::new() } else { format!("{gap}{{{}{comma}}}", pairs.join(",")) };
        let timestamp = self.timestamp_ms.map(|ms| format!(" {ms}")).unwrap_or_default();
        format!("{gap}{}{labels} {gap}{}{timestamp}{gap}", self.name, self.value)
    }
}

fn line() -> impl Strategy<Value = Line> {
    let label = ("[a-zA-Z_][a-zA-Z0-9_]{0,8}", r#"([\\"\n\r{},=# n]|\PC){0,12}"#);
    ("[a-zA-Z_:][a-zA-Z0-9_:]{0,20}", vec(label, 0..5), proptest::num::f64::ANY, option::of(any::<i64>())).prop_map(
        |(name, labels, value, timestamp_ms)| Line { name, labels, value: format!("{value:?}"), timestamp_ms },
    )
}

const JUNK: &[&[u8]] = &[
    b"",
    b"# HELP a 1",
    b"<html>",
    b"a",
    b"a{",
    b"a{b=\"c} 1",
    b"a{b=\"c\\",
    b"a{b=c} 1",
    b"a{=\"c\"} 1",
    b"a{b=\"\xff\"} 1",
    b"a{b=\"c\"}",
    b"a one",
    b"a 1,5",
    b"a-1",
    b"a 1 2 3",
    b"404 1",
    b"Error 500 occurred",
];

fn read(page: &[u8]) -> Vec<Line> {
    samples(page).map(Line::from).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn samples_survive_a_round_trip_among_junk(
        lines in vec((line(), select(JUNK)), 0..12),
        gap in select(&["", " ", "\t "][..]),
        end in select(&["\n", "\r\n"][..]),
        trailing_comma: bool,
    ) {
        let written = lines.iter().flat_map(|(line, junk)| [junk.to_vec(), line.write(gap, trailing_comma).into()]);
        let page = written.collect::<Vec<_>>().join(end.as_bytes());
        prop_assert_eq!(read(&page), lines.into_iter().map(|(line, _)| line).collect::<Vec<_>>());
    }

    #[test]
    fn a_damaged_line_costs_no_other(damaged in line(), at: prop::sample::Index, noise: Vec<u8>, next in line()) {
        let mut page = damaged.write("", false).into_bytes();
        page.truncate(at.index(page.len()));
        page.extend(noise.into_iter().chain(format!("\n{}\n", next.write("", false)).bytes()));
        prop_assert_eq!(read(&page).pop(), Some(next));
    }
}

#[test]
fn values_are_read_as_go_and_python_write_them() {
    let page = "\u{feff}a +Inf\na -Inf\na NaN\na 1.7981710992935038e+09\na{} -0.5\na 7 # {trace=\"x\"} 1";
    let values: Vec<_> = read(page.as_bytes()).into_iter().map(|line| line.value).collect();
    assert_eq!(values, ["inf", "-inf", "NaN", "1798171099.2935038", "-0.5", "7.0"]);
}

#[test]
fn a_stray_backslash_is_kept() {
    assert_eq!(read(br#"a{path="C:\models\\x"} 1"#)[0].labels[0].1, r"C:\models\x");
}

#[test]
fn a_name_is_matched_whole() {
    let page = b"waiting_by_reason{reason=\"x\"} 1\nwaiting{engine=\"0\"} 2\nwaiting 3";
    assert_eq!(samples_named(page, |name| name == b"waiting").map(|sample| sample.value).collect::<Vec<_>>(), [2., 3.]);
}

#[test]
fn types_are_listed() {
    let page = b"# HELP a TYPE b c\n# TYPE a histogram\r\na_sum 1\n# TYPE\n";
    assert_eq!(types(page).collect::<Vec<_>>(), [("a", "histogram")]);
}

#[test]
#[ignore = "needs captured pages in the folder that USHER_CAPTURES names"]
fn no_sample_of_a_real_page_is_lost() {
    let folder = std::path::PathBuf::from(std::env::var_os("USHER_CAPTURES").expect("USHER_CAPTURES is not set"));
    for (file, count) in [
        ("kube-apiserver-metrics.txt", 21_439),
        ("kube-scheduler-metrics.txt", 1_024),
        ("kube-controller-manager-metrics.txt", 1_294),
        ("vllm-0.35-stub-metrics-idle.txt", 415),
        ("llamacpp-metrics-load.txt", 11),
    ] {
        let page = std::fs::read_to_string(folder.join(file)).unwrap();
        let lines: Vec<_> = page.lines().filter(|line| !line.starts_with('#') && !line.is_empty()).collect();
        let read = read(page.as_bytes());
        assert_eq!((lines.len(), read.len()), (count, count), "{file}");
        for (line, read) in lines.into_iter().zip(read) {
            let (series, value) = line.rsplit_once(' ').unwrap();
            assert_eq!(read.write("", false), format!("{series} {:?}", value.parse::<f64>().unwrap()));
        }
    }
}
