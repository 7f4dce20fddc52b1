//! What the pages name must exist.

use std::collections::BTreeSet;

use usher_harness::root;

use crate::page::Page;

/// Flags of engines and tools that the pages name.
const FLAGS_OF_OTHERS: &[&str] = &[
    "--bench",
    "--data-parallel-size",
    "--disable-log-stats",
    "--dp-size",
    "--enable-cache-report",
    "--enable-metrics",
    "--enable-priority-scheduling",
    "--enable-prompt-tokens-details",
    "--enable-session-radix-cache",
    "--extra_llm_api_options",
    "--flag",
    "--host",
    "--lora-paths",
    "--metrics",
    "--scheduling-policy",
    "--wait",
];

/// The anchors that GitHub gives a page's headings.
fn anchors(page: &Page) -> Vec<String> {
    let anchor = |title: &str| {
        title.to_lowercase().replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "").replace(' ', "-")
    };
    page.prose()
        .lines()
        .filter(|line| line.starts_with('#'))
        .map(|line| anchor(line.trim_matches(['#', ' '])))
        .collect()
}

fn links(page: &Page) -> Vec<String> {
    let prose = page.prose();
    let targets = prose.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
    targets.filter(|target| !target.starts_with("https://")).map(String::from).collect()
}

fn flags(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c));
    words.filter(|word| word.strip_prefix("--").is_some_and(|name| name.starts_with(char::is_alphabetic))).collect()
}

#[test]
fn no_link_is_broken_and_every_page_has_one_to_it() {
    let (pages, mut linked) = (Page::all(), BTreeSet::from([root().join("README.md").canonicalize().unwrap()]));
    for page in &pages {
        for link in links(page) {
            let (file, anchor) = link.split_once('#').unwrap_or((&link, ""));
            let path = root().join(if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) });
            let works =
                path.exists() && (anchor.is_empty() || anchors(&Page::open(&path)).iter().any(|it| it == anchor));
            assert!(works, "{} links to {link}", page.path.display());
            linked.insert(path.canonicalize().unwrap());
        }
    }
    for Page { path, .. } in &pages {
        assert!(linked.contains(&root().join(path).canonicalize().unwrap()), "nothing links to {}", path.display());
    }
}

#[test]
fn every_flag_that_a_sentence_names_exists() {
    let list = Page::open("docs/reference/flags.md").text;
    let known: Vec<_> = flags(&list).into_iter().chain(FLAGS_OF_OTHERS.iter().copied()).collect();
    // A name that ends in a dash stands for all that begin so.
    let exists =
        |flag: &&str| known.iter().any(|known| known == flag || flag.ends_with('-') && known.starts_with(flag));
    let mut unknown = Vec::new();
    for page in Page::all().iter().filter(|page| !page.path.starts_with("docs/contributing")) {
        unknown.extend(flags(&page.prose()).into_iter().filter(|flag| !exists(flag)).map(String::from));
    }
    assert_eq!(unknown, [""; 0]);
}
