//! The scanner takes any page, junk costs no other line its sample, and a sample that is printed again reads the same.

#![no_main]

use usher_promtext::{Sample, is_name, samples, samples_named, types};

libfuzzer_sys::fuzz_target!(|page: &[u8]| {
    types(page).for_each(|(name, kind)| assert!(!name.is_empty() && !kind.is_empty()));
    assert_eq!(samples_named(page, |_| true).count(), samples(page).count());
    for sample in samples(page) {
        assert!(is_name(sample.name));
        let line = print(sample);
        assert_eq!(Sample::parse(line.as_bytes()).map(print).as_ref(), Some(&line));
    }

    let longer = [page, b"\nlast{a=\"b\"} 7\n"].concat();
    assert_eq!(samples(&longer).count(), samples(page).count() + 1);
    assert_eq!(samples(&longer).last().map(print).as_deref(), Some("last{a=\"b\",} 7 "));
});

fn print(sample: Sample<'_>) -> String {
    let escape = |value: &str| value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
    let labels: String = sample.labels.iter().map(|(name, value)| format!("{name}=\"{}\",", escape(&value))).collect();
    let timestamp = sample.timestamp_ms.map(|ms| ms.to_string()).unwrap_or_default();
    format!("{}{{{labels}}} {} {timestamp}", sample.name, sample.value)
}
