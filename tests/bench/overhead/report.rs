//! The figures of all rounds, and their tables.

use std::collections::BTreeMap;

#[derive(Default)]
pub struct Figures {
    /// In the order in which they were first taken.
    measures: Vec<String>,
    rounds: BTreeMap<(String, &'static str), Vec<f64>>,
}

impl Figures {
    pub fn add(&mut self, measure: &str, router: &'static str, value: f64) {
        if !self.measures.iter().any(|known| known == measure) {
            self.measures.push(measure.into());
        }
        self.rounds.entry((measure.into(), router)).or_default().push(value);
    }

    pub fn get(&self, measure: &str, router: &'static str) -> Option<&[f64]> {
        self.rounds.get(&(measure.into(), router)).map(Vec::as_slice)
    }

    pub fn print(&self, routers: &[&'static str]) {
        println!("\n| Median (least-most) | {} |\n|---|{}", routers.join(" | "), "---|".repeat(routers.len()));
        for measure in &self.measures {
            let cell =
                |router: &&'static str| self.get(measure, router).map(|values| spread(values, 0)).unwrap_or_default();
            println!("| {measure} | {} |", routers.iter().map(cell).collect::<Vec<_>>().join(" | "));
        }
    }
}

/// Prints the ratio of `ours` to the least of `theirs`, taken round by round.
pub fn target(name: &str, ours: Option<&[f64]>, theirs: &[Option<&[f64]>], limit: f64) {
    let (Some(ours), Some(theirs)) = (ours, theirs.iter().copied().collect::<Option<Vec<_>>>()) else { return };
    let least = |round: usize| theirs.iter().map(|values| values[round]).fold(f64::INFINITY, f64::min);
    let ratios: Vec<_> = ours.iter().enumerate().map(|(round, value)| value / least(round)).collect();
    let verdict = if quantile(&ratios, 0.5) <= limit { "met" } else { "missed" };
    println!("| {name} | {} | {limit} | {verdict} |", spread(&ratios, 2));
}

pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}

fn spread(values: &[f64], digits: usize) -> String {
    let [least, median, most] = [0.0, 0.5, 1.0].map(|share| quantile(values, share));
    format!("{median:.digits$} ({least:.digits$}-{most:.digits$})")
}
