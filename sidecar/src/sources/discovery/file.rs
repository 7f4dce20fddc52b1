//! The text of an endpoints file.

use std::{collections::BTreeMap, net::Ipv6Addr};

use anyhow::{Context as _, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::{
    entry::Entry,
    roles::{self, ROLE_LABEL},
    selector::{self, Labels},
};
use crate::base::text;

pub type Entries = BTreeMap<Entry, Labels>;

/// The file of the Go picker's `file-discovery`.
#[derive(Deserialize)]
struct Yaml {
    endpoints: Option<Vec<YamlEntry>>,
}

#[derive(Deserialize)]
struct YamlEntry {
    address: String,
    port: Value,
    labels: Option<Labels>,
}

/// Reads entries that are apart by line ends, spaces or commas. `KEY=VALUE` labels those on its line, and `#` starts a comment.
pub fn parse(text: &str) -> anyhow::Result<Entries> {
    let first = text.lines().flat_map(words).next().unwrap_or_default();
    if ["endpoints:", "---"].contains(&first) || first.starts_with('{') {
        return parse_yaml(text);
    }
    let mut entries = Entries::new();
    for (line, number) in text.lines().zip(1..) {
        // The wrong file may have been named, so only the start of a word is repeated.
        let place = |word: &str| format!("line {number}: {:?}", word.chars().take(60).collect::<String>());
        let labels = words(line).filter_map(|word| Some(label(word.split_once('=')?).with_context(|| place(word))));
        let labels: Labels = labels.collect::<Result<_, _>>()?;
        let mut hosts = words(line).filter(|word| !word.contains('=')).peekable();
        ensure!(hosts.peek().is_some() || labels.is_empty(), "line {number}: it has labels but no HOST:PORT");
        for word in hosts {
            entries.insert(word.parse().with_context(|| place(word))?, labels.clone());
        }
    }
    Ok(entries)
}

fn words(line: &str) -> impl Iterator<Item = &str> {
    let content = line.split('#').next().unwrap_or_default();
    content.split(|c: char| c.is_whitespace() || c == ',').filter(|word| !word.is_empty())
}

fn label((key, value): (&str, &str)) -> anyhow::Result<(String, String)> {
    let key = if key == "role" { ROLE_LABEL } else { key };
    ensure!(key != ROLE_LABEL || roles::duties(value).is_some(), "a role is prefill, decode or prefill-decode");
    Ok((selector::key(key)?, selector::value(value)?))
}

fn parse_yaml(yaml: &str) -> anyhow::Result<Entries> {
    let entry = |(index, YamlEntry { address, port, labels }): (usize, YamlEntry)| {
        let host = if address.parse::<Ipv6Addr>().is_ok() { format!("[{address}]") } else { address };
        let entry = format!("{host}:{}", port.as_str().map_or_else(|| port.to_string(), String::from)).parse::<Entry>();
        Ok((entry.with_context(|| format!("endpoints[{index}]"))?, labels.unwrap_or_default()))
    };
    text::yaml::<Yaml>(yaml)?.endpoints.into_iter().flatten().enumerate().map(entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_has_addresses_names_and_comments() {
        let entries = parse("# pool\n10.0.0.1:80, [fd00::1]:81\n\n\tvllm-0.llm:82\u{a0}# spare\n").unwrap();
        assert_eq!(
            entries.keys().map(Entry::to_string).collect::<Vec<_>>(),
            ["10.0.0.1:80", "[fd00::1]:81", "vllm-0.llm:82"]
        );
        assert_eq!(entries.keys().map(|entry| entry.address().is_some()).collect::<Vec<_>>(), [true, true, false]);
    }

    #[test]
    fn labels_are_for_their_line_and_the_go_picker_s_file_says_the_same() {
        let ours = parse("10.0.0.1:80 role=prefill gpu=h100\nendpoints:81").unwrap();
        assert_eq!(ours.values().map(Labels::len).collect::<Vec<_>>(), [2, 0]);
        let yaml = "# pool\nendpoints:\n- {name: a, address: 10.0.0.1, port: '80', labels: {llm-d.ai/role: prefill, gpu: h100}}\n- {address: endpoints, port: 81}";
        assert_eq!(parse(yaml).unwrap(), ours);
        assert_eq!(parse(r#"{"endpoints": []}"#).unwrap().len(), 0);
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (word, cause) in [
            ("vllm", "no port"),
            ("[::1]", "no port"),
            ("http://vllm:8000", "no scheme"),
            ("vllm:0", "1 to 65535"),
            ("vllm:80000", "1 to 65535"),
            ("fd00::1:8000", "brackets"),
            ("10.0.1:8000", "not an IP address"),
            (":8000", "not an IP address"),
            ("\"vllm:8000", "not an IP address"),
            ("0.0.0.0:8000", "for listening"),
            ("b:1 role=prefil", "prefill, decode or prefill-decode"),
            ("role=prefill", "no HOST:PORT"),
        ] {
            let error = format!("{:#}", parse(&format!("a:1\n{word}")).unwrap_err());
            assert!(error.starts_with("line 2: ") && error.contains(cause), "{word}: {error}");
        }
    }
}
