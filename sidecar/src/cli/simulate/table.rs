//! The results, for people.

use std::collections::BTreeSet;

use super::row::Row;

pub fn render(rows: &[Row], pods: u16, load_unit: &str) -> String {
    let blocks = rows.chunk_by(|a, b| a.load == b.load).map(|rows| {
        let Row { load, summary, .. } = &rows[0];
        let title = format!("Simulated: {} requests on {pods} pods at load {load} ({load_unit})", summary.requests);
        format!(
            "{title}\n\n{}\nMean time to first token (ms), by tokens in the prompt\n\n{}{}",
            totals(rows),
            sizes(rows),
            best_split(rows, pods)
        )
    });
    let mut text = blocks.collect::<Vec<_>>().join("\n");
    if let Some(count) = rows.iter().map(|row| row.summary.too_long).max().filter(|&count| count > 0) {
        text += &format!("\nUp to {count} requests were larger than a pod's whole KV cache: see --kv-tokens.\n");
    }
    text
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
    let header = ["policy", "TTFT mean ms", "TTFT p99 ms", "end-to-end mean ms", "cache hits", "within SLO", "refused"];
    let line = |row @ Row { summary, .. }: &Row| {
        let times = [summary.ttft_mean_ms, summary.ttft_p99_ms, summary.e2e_mean_ms].map(|ms| figure(ms, 0, ""));
        let shares = [summary.hit_ratio, summary.slo_ratio].map(|ratio| figure(100.0 * ratio, 1, "%"));
        [row.label()].into_iter().chain(times).chain(shares).chain([summary.refused.to_string()]).collect()
    };
    align(header.map(String::from).into(), rows.iter().map(line))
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
