//! Whether a command printed what the manual shows.

/// The lines that are shown must all be printed, in their order. `...` stands for any text. Ports and the figures in
/// tables differ from run to run, so there any number will do for another.
pub fn shows(printed: &str, shown: &[String]) -> bool {
    let mut printed = printed.lines();
    shown.iter().filter(|line| !line.is_empty()).all(|shown| {
        let is_row = shown.contains("  ");
        printed.any(|printed| fits(&without_figures(printed, is_row), &without_figures(shown, is_row)))
    })
}

fn without_figures(line: &str, is_row: bool) -> String {
    let words = line.split_whitespace().map(|word| match word.split_once("127.0.0.1:") {
        Some((before, port)) => format!("{before}PORT{}", port.trim_start_matches(|c: char| c.is_ascii_digit())),
        None if is_row && word.starts_with(|c: char| c.is_ascii_digit() || c == '-') => "NUMBER".into(),
        None => word.into(),
    });
    words.collect::<Vec<_>>().join(" ")
}

fn fits(text: &str, pattern: &str) -> bool {
    let Some((start, rest)) = pattern.split_once("...") else { return text == pattern };
    text.strip_prefix(start)
        .is_some_and(|text| (0..=text.len()).filter_map(|n| text.get(n..)).any(|end| fits(end, rest)))
}

#[test]
fn only_ports_and_the_figures_of_a_table_may_differ() {
    let shown = ["2/2 ready, ... queued", "127.0.0.1:8001  ready  3  -"].map(String::from);
    assert!(shows("2/2 ready, 5 queued\nNAME\n127.0.0.1:8002    ready  41  9%", &shown));
    for printed in [
        "1/2 ready, 5 queued\n127.0.0.1:8001  ready  3  -",
        "2/2 ready, 5 queued\n127.0.0.1:8001  ejected  3  -",
        "127.0.0.1:8001  ready  3  -\n2/2 ready, 5 queued",
    ] {
        assert!(!shows(printed, &shown), "{printed}");
    }
}
