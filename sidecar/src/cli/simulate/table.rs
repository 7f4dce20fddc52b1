//! The results, for people.

use std::collections::BTreeSet;

use super::{numbers::LOADS, row::Row, search::Goal};

const FIGURES: [&str; 6] = ["TTFT mean ms", "TTFT p99 ms", "end-to-end mean ms", "cache hits", "within SLO", "refused"];

pub fn render(rows: &[Row], load_unit: &str) -> String {
    let blocks = rows.chunk_by(|a, b| (a.pods, a.load) == (b.pods, b.load)).map(|rows| {
        let Row { load, pods, summary, .. } = &rows[0];
        let title = format!("Simulated: {} requests on {pods} pods at load {load} ({load_unit})", summary.requests);
        format!(
            "{title}\n\n{}\nMean time to first token (ms), by tokens in the prompt\n\n{}{}",
            totals(rows),
            sizes(rows),
            best_split(rows, *pods)
        )
    });
    blocks.collect::<Vec<_>>().join("\n") + &too_long(rows)
}

/// The results of searches, with the figures at the limit that each found.
pub fn render_limits(rows: &[Row], goal: Goal, share: f64, load_unit: &str) -> String {
    let is_alike = |a: &Row, b: &Row| if goal == Goal::MaxLoad { a.pods == b.pods } else { a.load == b.load };
    let blocks = rows.chunk_by(is_alike).map(|rows| {
        let (title, column) = match goal {
            Goal::MaxLoad => (format!("the most load ({load_unit}) that {} pods carry", rows[0].pods), "load"),
            Goal::MinPods => (format!("the fewest pods that carry load {} ({load_unit})", rows[0].load), "pods"),
        };
        let line = |row: &Row| {
            let limit = match goal {
                _ if !row.meets(share) => "none".into(),
                Goal::MaxLoad if row.load == *LOADS.end() => format!("{} or more", row.load),
                Goal::MaxLoad => row.load.to_string(),
                Goal::MinPods => row.pods.to_string(),
            };
            [row.label(), limit].into_iter().chain(figures(row)).collect()
        };
        let table =
            align(["policy", column].into_iter().chain(FIGURES).map(String::from).collect(), rows.iter().map(line));
        format!("Simulated: {title} with {}% of requests within the SLO\n\n{table}", (share * 1e4).round() / 100.0)
    });
    let mut text = blocks.collect::<Vec<_>>().join("\n");
    if rows.iter().any(|row| !row.meets(share)) {
        text += "\n\"none\": the SLO is missed even on a pool with room to spare. The figures are from such a run.\n";
    }
    text + &too_long(rows)
}

fn too_long(rows: &[Row]) -> String {
    match rows.iter().map(|row| row.summary.too_long).max() {
        None | Some(0) => String::new(),
        Some(count) => format!("\nUp to {count} requests were larger than a pod's whole KV cache: see --kv-tokens.\n"),
    }
}

/// A split that serves fewer requests is no better for being quicker with the rest.
fn best_split(rows: &[Row], pods: u16) -> String {
    let rank = |Row { summary, .. }: &&Row| (summary.refused + summary.too_long, summary.e2e_mean_ms.to_bits());
    let is_choice = rows.iter().any(|row| row.prefill_pods != rows[0].prefill_pods);
    match rows.iter().min_by_key(rank).and_then(|best| best.prefill_pods).filter(|_| is_choice) {
        None => String::new(),
        Some(0) => "\nThe lowest mean end-to-end time is with no split.\n".into(),
        Some(count) => {
            format!("\nThe lowest mean end-to-end time is with {count} prefill and {} decode pods.\n", pods - count)
        }
    }
}

fn totals(rows: &[Row]) -> String {
    let conversation = rows[0].delays.conversation_mean_ms.map(|_| "conversation s");
    let header = ["policy"].into_iter().chain(FIGURES).chain(["longest wait ms"]).chain(conversation);
    let line = |row @ Row { delays, .. }: &Row| {
        let conversation = delays.conversation_mean_ms.map(|ms| figure(ms / 1e3, 1, ""));
        [row.label()]
            .into_iter()
            .chain(figures(row))
            .chain([figure(delays.wait_max_ms, 0, "")])
            .chain(conversation)
            .collect()
    };
    align(header.map(String::from).collect(), rows.iter().map(line))
}

fn figures(Row { summary, .. }: &Row) -> impl Iterator<Item = String> {
    let times = [summary.ttft_mean_ms, summary.ttft_p99_ms, summary.e2e_mean_ms].map(|ms| figure(ms, 0, ""));
    let shares = [summary.hit_ratio, summary.slo_ratio].map(|ratio| figure(100.0 * ratio, 1, "%"));
    times.into_iter().chain(shares).chain([summary.refused.to_string()])
}

fn sizes(rows: &[Row]) -> String {
    let classes = rows.iter().flat_map(|row| &row.summary.ttft_by_prompt_size);
    let classes: BTreeSet<_> = classes.map(|class| (class.min_tokens, class.max_tokens)).collect();
    let names = classes.iter().map(|&(min, max)| max.map_or(format!("{min} or more"), |max| format!("{min} to {max}")));
    let line = |row: &Row| {
        let times = classes.iter().map(|&(min, _)| {
            let class = row.summary.ttft_by_prompt_size.iter().find(|class| class.min_tokens == min);
            figure(class.map_or(f64::NAN, |class| class.ttft_mean_ms), 0, "")
        });
        [row.label()].into_iter().chain(times).collect()
    };
    align(["policy".into()].into_iter().chain(names).collect(), rows.iter().map(line))
}

fn figure(value: f64, decimals: usize, unit: &str) -> String {
    if value.is_nan() { "-".into() } else { format!("{value:.decimals$}{unit}") }
}

/// Sets the first column flush left, and the others flush right.
fn align(header: Vec<String>, body: impl Iterator<Item = Vec<String>>) -> String {
    let lines: Vec<_> = [header].into_iter().chain(body).collect();
    let cell = |(column, cell): (usize, &String)| {
        let width = lines.iter().map(|line| line[column].len()).max().unwrap_or_default();
        if column == 0 { format!("{cell:<width$}") } else { format!("  {cell:>width$}") }
    };
    lines.iter().map(|line| line.iter().enumerate().map(cell).collect::<String>() + "\n").collect()
}
