//! A forgiving scanner for the Prometheus text format.
//!
//! Each line stands alone: one that cannot be read is skipped, and costs no other line its sample. Nothing is
//! allocated, except for a label value that has an escape in it.
//!
//! ```
//! let page = b"# TYPE queue gauge\nqueue{model=\"smol\"} 3\n<junk>\n";
//! let samples: Vec<_> = usher_promtext::samples(page).collect();
//! assert_eq!((samples.len(), samples[0].name, samples[0].value), (1, "queue", 3.0));
//! assert_eq!(samples[0].labels.get("model").as_deref(), Some("smol"));
//! ```

mod labels;
mod name;

pub use labels::Labels;
pub use name::is_name;
use name::name_length;

/// One line of a page.
#[derive(Clone, Copy, Debug)]
pub struct Sample<'a> {
    pub name: &'a str,
    pub labels: Labels<'a>,
    /// May be infinite, or not a number.
    pub value: f64,
    /// Milliseconds since 1970, if the line says.
    pub timestamp_ms: Option<i64>,
}

/// Every sample of `page`, in order.
pub fn samples(page: &[u8]) -> impl Iterator<Item = Sample<'_>> {
    lines(page).filter_map(Sample::parse)
}

/// The samples whose name is `wanted`. The labels and values of the others are never looked at.
pub fn samples_named(page: &[u8], mut wanted: impl FnMut(&[u8]) -> bool) -> impl Iterator<Item = Sample<'_>> {
    lines(page).filter(move |line| wanted(&line[..name_length(line)])).filter_map(Sample::parse)
}

/// The name and type, such as `histogram`, of each family that declares one.
pub fn types(page: &[u8]) -> impl Iterator<Item = (&str, &str)> {
    lines(page).filter_map(|line| {
        let declaration = line.strip_prefix(b"#")?.trim_ascii_start().strip_prefix(b"TYPE ")?;
        let mut words = str::from_utf8(declaration).ok()?.split_ascii_whitespace();
        words.next().zip(words.next())
    })
}

/// The lines of `page`, without their indentation. For a caller that has a quicker test than [`samples_named`].
pub fn lines(page: &[u8]) -> impl Iterator<Item = &[u8]> {
    let page = page.strip_prefix("\u{feff}".as_bytes()).unwrap_or(page);
    let mut start = 0;
    memchr::memchr_iter(b'\n', page).chain([page.len()]).map(move |end| {
        let line = &page[start..end];
        start = end + 1;
        line.trim_ascii_start()
    })
}

impl<'a> Sample<'a> {
    /// Reads one of [`lines`]. Comments, blank lines and junk give `None`.
    pub fn parse(line: &'a [u8]) -> Option<Self> {
        let length = Some(name_length(line)).filter(|&length| length > 0)?;
        let (name, rest) = str::from_utf8(line).ok()?.split_at_checked(length)?;
        let (labels, rest) = match rest.trim_ascii_start().strip_prefix('{') {
            Some(inside) => Labels::parse(inside)?,
            None => (Labels::default(), rest.strip_prefix([' ', '\t'])?),
        };
        // OpenMetrics may add an exemplar after a `#`.
        let mut words = rest.split_ascii_whitespace().take_while(|word| !word.starts_with('#'));
        let value = words.next()?.parse().ok()?;
        let timestamp_ms = match words.next() {
            Some(word) => Some(timestamp_ms(word)?),
            None => None,
        };
        words.next().is_none().then_some(Self { name, labels, value, timestamp_ms })
    }
}

/// The classic format has whole milliseconds. A fraction marks OpenMetrics, which has seconds.
fn timestamp_ms(word: &str) -> Option<i64> {
    word.parse().ok().or_else(|| word.parse().ok().map(|seconds: f64| (seconds * 1000.0).round() as i64))
}
