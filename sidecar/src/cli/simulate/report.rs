//! `--report`: what usher would change on this traffic, against the rule that routes it today.

use minijinja::{Environment, value::Serde};
use serde::Serialize;
use serde_json::json;
use usher_picker::{Policy, WhenLate};
use usher_sim::Trace;

use super::{
    chart,
    numbers::LOADS,
    row::Row,
    runs::{Run, Runner, in_parallel},
    search::Goal,
};

/// The chart's loads, as multiples of the most that today's rule carries.
const STEPS: [f64; 6] = [0.5, 0.75, 1.0, 1.25, 1.5, 2.0];
/// Smaller differences than these are within the simulator's error: in mean latency, in the share on time, and in load.
const LATENCY_GAIN: f64 = 0.05;
const ON_TIME_GAIN: f64 = 0.02;
const LOAD_GAIN: f64 = 0.1;

/// A report takes dozens of runs. So many requests fill and turn over the caches of a pool of this size.
pub fn most_requests(pods: u16) -> usize {
    (2500 * usize::from(pods)).clamp(20_000, 60_000)
}

/// In the first three lists usher comes first, then usher with targets, and then today's rule.
#[derive(Debug, Serialize)]
pub struct Report {
    today: Vec<Row>,
    most_load: Vec<Row>,
    fewest_pods: Vec<Row>,
    /// For the chart.
    results: Vec<Row>,
    verdict: Vec<String>,
    #[serde(skip)]
    share: f64,
}

impl Report {
    /// This `share` of the requests must be on time.
    pub fn make(runner: &Runner, today: Run, policies: &[Policy], share: f64) -> anyhow::Result<Self> {
        let usher = [None, today.when_late.or(Some(WhenLate::Wait))].map(|when_late| (Policy::Usher, when_late));
        let mut others: Vec<_> =
            policies.iter().filter(|&&policy| policy != Policy::Usher).map(|&it| (it, None)).collect();
        others.extend(others.is_empty().then_some((Policy::LeastRequest, None)));
        let contenders = usher.into_iter().chain(others);
        let runs: Vec<_> = contenders.map(|(policy, when_late)| Run { policy, when_late, ..today }).collect();

        let today = in_parallel(&runs, |run| runner.replay(run))?;
        let searches: Vec<_> =
            [Goal::MaxLoad, Goal::MinPods].iter().flat_map(|&goal| runs.iter().map(move |&run| (goal, run))).collect();
        let mut most_load = in_parallel(&searches, |(goal, run)| goal.find(runner, run, share))?;
        let fewest_pods = most_load.split_off(runs.len());
        let limit = Some(&most_load[2]).filter(|row| row.meets(share)).unwrap_or(&today[2]).load;
        let scale = if matches!(runner.trace, Trace::Arrivals(_)) { 100.0 } else { 1.0 };
        let mut loads = Vec::from(STEPS.map(|step| ((step * limit * scale).ceil() / scale).min(*LOADS.end())));
        loads.dedup();
        let steps: Vec<_> = loads.iter().flat_map(|&load| runs.iter().map(move |&run| Run { load, ..run })).collect();
        let results = in_parallel(&steps, |run| runner.replay(run))?;
        let report = Self { today, most_load, fewest_pods, results, verdict: Vec::new(), share };
        Ok(Self { verdict: report.judge(), ..report })
    }

    /// The first sentence is the answer.
    fn judge(&self) -> Vec<String> {
        let (rule, theirs) = (&self.today[2].policy, &self.today[2].summary);
        let (mut gains, mut losses) = (Vec::new(), Vec::new());
        let mut weigh = |gain: f64, least: f64, sentence: String| {
            if gain.abs() >= least {
                if gain > 0.0 { &mut gains } else { &mut losses }.push(sentence);
            }
        };
        let ours = &self.today[0].summary;
        let saved = 1.0 - ours.e2e_mean_ms / theirs.e2e_mean_ms;
        let change = format!("{:.0}% {}", 100.0 * saved.abs(), if saved > 0.0 { "less" } else { "more" });
        weigh(saved, LATENCY_GAIN, format!("At today's load, a request takes {change} time on average."));
        let on_time = self.today[0].summary.slo_ratio.max(self.today[1].summary.slo_ratio);
        let shares =
            format!("{:.0}% of the requests are on time, against {:.0}%", 100.0 * on_time, 100.0 * theirs.slo_ratio);
        weigh(on_time - theirs.slo_ratio, ON_TIME_GAIN, format!("At today's load, {shares}."));

        let best = |rows: &[Row], value: fn(&Row) -> f64| {
            let passing = |rows: &[Row]| rows.iter().filter(|row| row.meets(self.share)).map(value).reduce(f64::max);
            passing(&rows[..2]).zip(passing(&rows[2..3]))
        };
        if let Some((ours, theirs)) = best(&self.most_load, |row| row.load) {
            weigh(ours / theirs - 1.0, LOAD_GAIN, format!("The same pods carry {:.2} times the load.", ours / theirs));
        }
        if let Some((ours, theirs)) = best(&self.fewest_pods, |row| -f64::from(row.pods)) {
            weigh(ours - theirs, 1.0, format!("Today's load needs {} pods, against {}.", -ours, -theirs));
        }
        let answer = match (gains.is_empty(), losses.is_empty()) {
            (true, true) => format!("There is nothing to gain: {rule} does as well as usher on this traffic."),
            (true, false) => format!("There is nothing to gain: {rule} does better than usher on this traffic."),
            (false, true) => format!("usher does better than {rule} on this traffic."),
            (false, false) => format!("usher does better than {rule} in some ways, and worse in others."),
        };
        [answer].into_iter().chain(gains).chain(losses).collect()
    }

    pub fn summary(&self) -> String {
        format!("Simulated: {}\n", self.verdict.join("\n"))
    }

    /// `notes` say how the trace was read.
    pub fn page(&self, runner: &Runner, title: &str, notes: &[String]) -> anyhow::Result<String> {
        let label =
            |row: &Row| if row.has_targets { format!("{} with targets", row.policy) } else { row.policy.clone() };
        let line = |(at, row): (usize, &Row)| {
            let [load, pods] =
                [&self.most_load[at], &self.fewest_pods[at]].map(|it| it.meets(self.share).then_some(it));
            json!({"name": label(row), "row": row, "load": load.map(|it| it.load), "pods": pods.map(|it| it.pods)})
        };
        let [ttft, per_1k, tpot] =
            [runner.slo.ttft, runner.slo.ttft_per_1k, runner.slo.tpot].map(|time| time.as_micros() as f64 / 1e3);
        let values = json!({
            "title": title,
            "verdict": self.verdict,
            "lines": Vec::from_iter(self.today.iter().enumerate().map(line)),
            "chart": chart::render(&self.results, label, title, runner.trace.load_unit()),
            "share": self.share,
            "unit": runner.trace.load_unit(),
            "engines": runner.pool.engines(),
            "slo": {"ttft": ttft, "per_1k": per_1k, "tpot": tpot},
            "notes": notes,
        });
        Ok(Environment::new().render_named_str("report.html", include_str!("report.html"), Serde(values))?)
    }
}
