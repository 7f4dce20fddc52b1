//! Filters a page by family.

use std::collections::{BTreeMap, HashMap, HashSet};

use usher_promtext::Sample;

/// What a sample's name may add to its family's.
const SUFFIXES: [&str; 6] = ["_bucket", "_sum", "_count", "_total", "_created", "_info"];

/// Patterns for the families to keep. With none, all are kept.
#[derive(Clone, Debug)]
pub struct Keep(Vec<String>);

/// What is left of a page. It stays text until it is written, which takes a tenth of the memory of parsed samples.
#[derive(Debug)]
pub struct Kept {
    pub lines: Vec<u8>,
    /// Whether each pattern matched anything.
    pub matched: BTreeMap<String, bool>,
}

impl Keep {
    pub fn new(patterns: &[impl AsRef<str>]) -> Self {
        Self(patterns.iter().map(|pattern| pattern.as_ref().trim().into()).collect())
    }

    pub fn or(&self, defaults: &[&str]) -> Self {
        if self.0.is_empty() { Self::new(defaults) } else { self.clone() }
    }

    /// A family is kept whole if a pattern matches its name or that of one of its samples. `None` if the page is not
    /// metrics.
    pub fn filter(&self, page: &[u8]) -> Option<Kept> {
        let samples: Vec<_> =
            usher_promtext::lines(page).filter_map(|line| Some((Sample::parse(line)?.name, line))).collect();
        let families = families(page, samples.iter().map(|(name, _)| *name).collect());
        let mut wanted = HashSet::new();
        let mut matched = BTreeMap::new();
        for pattern in &self.0 {
            let hits = families.iter().filter(|(name, family)| matches(pattern, name) || matches(pattern, family));
            let hits: Vec<_> = hits.map(|(_, family)| *family).collect();
            matched.insert(pattern.clone(), !hits.is_empty());
            wanted.extend(hits);
        }
        let kept = samples.iter().filter(|(name, _)| self.0.is_empty() || wanted.contains(families[name]));
        let lines = kept.map(|(_, line)| *line).collect::<Vec<_>>().join(&b'\n');
        // A server that has measured nothing yet may give an empty page, or comments alone.
        let is_blank = usher_promtext::lines(page).all(|line| line.first().is_none_or(|&byte| byte == b'#'));
        (is_blank || !samples.is_empty()).then_some(Kept { lines, matched })
    }
}

/// The family of each name. A histogram that declares no type is known by its buckets.
fn families<'a>(page: &'a [u8], names: HashSet<&'a str>) -> HashMap<&'a str, &'a str> {
    let declared: HashMap<_, _> = usher_promtext::types(page).collect();
    let has_parts = |base: &&str| match declared.get(base) {
        Some(kind) => !matches!(*kind, "gauge" | "untyped" | "unknown"),
        None => names.contains(&*format!("{base}_bucket")),
    };
    let family = |name: &'a str| {
        let base = SUFFIXES.into_iter().find_map(|suffix| name.strip_suffix(suffix)).filter(has_parts);
        base.filter(|_| !declared.contains_key(name)).unwrap_or(name)
    };
    names.iter().map(|&name| (name, family(name))).collect()
}

fn matches(pattern: &str, name: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name.strip_prefix(first).and_then(|name| name.strip_suffix(last));
    between.and_then(|name| middle.split('*').try_fold(name, |name, part| Some(name.split_once(part)?.1))).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: &str = r#"# TYPE wait histogram
        wait_bucket{le="+Inf"} 1
        wait_sum 1
        wait_count 1
        # TYPE wait_created gauge
        wait_created 1
        # TYPE pause summary
        pause{quantile="0.5"} 1
        pause_count 1
        bare_bucket{le="+Inf"} 1
        bare_sum 1
        # TYPE pods gauge
        pods 1
        pods_count 1"#;

    fn kept(pattern: &str) -> String {
        let lines = Keep::new(&[pattern]).filter(PAGE.as_bytes()).unwrap().lines;
        usher_promtext::samples(&lines).map(|sample| sample.name).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_family_is_kept_whole_and_alone() {
        assert_eq!(kept("wait"), "wait_bucket wait_sum wait_count");
        assert_eq!(kept("wait_sum"), "wait_bucket wait_sum wait_count");
        assert_eq!(kept("pause"), "pause pause_count");
        assert_eq!(kept("bare"), "bare_bucket bare_sum");
        assert_eq!(kept("pods"), "pods");
        assert_eq!(kept("p*s"), "pods");
    }

    #[test]
    fn a_star_is_the_only_wildcard() {
        for pattern in ["*", "a*", "*c", "a*c", "a**c", "*b*", "a*b*c", "a:b_c*"] {
            assert!(matches(pattern, "a:b_c"), "{pattern}");
        }
        for pattern in ["", "a", "b*", "*b", "a*c*c", "a:b*b_c", "a.b_c", "a?b_c", "*c*b*"] {
            assert!(!matches(pattern, "a:b_c"), "{pattern}");
        }
    }

    #[test]
    fn a_web_page_is_not_metrics_but_an_empty_one_is() {
        let all = Keep(Vec::new());
        assert!(all.filter(b"<html>\n<p>Welcome</p>").is_none());
        assert!(all.filter(b"# TYPE a counter\n\n").is_some_and(|kept| kept.lines.is_empty()));
    }
}
