//! The share of requests on time, and latency, against load, as SVG.

use std::ops::Range;

use usher_picker::Policy;
use usher_sim::Summary;

use super::row::Row;

const WIDTH: f64 = 1410.0;
const HEIGHT: f64 = 420.0;
const PLOT_TOP: f64 = 76.0;
const PLOT_BOTTOM: f64 = 356.0;
const PLOT_WIDTH: f64 = 330.0;
const LEGEND_LEFT: f64 = 1246.0;
const MAX_TICKS: usize = 8;

/// Okabe and Ito's colours, which most colour-blind readers can tell apart.
const COLOURS: [&str; 8] = ["#0072b2", "#999999", "#000000", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9"];

struct Panel {
    title: &'static str,
    left: f64,
    scale: Scale,
    value: fn(&Summary) -> f64,
}

#[derive(Clone, Copy)]
enum Scale {
    Percent,
    /// An overloaded policy is a hundred times slower than the rest, which a linear scale would draw as one line.
    LogMilliseconds,
}

const PANELS: [Panel; 3] = [
    Panel { title: "Requests on time", left: 72.0, scale: Scale::Percent, value: |summary| 100.0 * summary.slo_ratio },
    Panel {
        title: "Mean time to first token (log scale)",
        left: 482.0,
        scale: Scale::LogMilliseconds,
        value: |summary| summary.ttft_mean_ms,
    },
    Panel {
        title: "Mean end-to-end latency (log scale)",
        left: 892.0,
        scale: Scale::LogMilliseconds,
        value: |summary| summary.e2e_mean_ms,
    },
];

struct Series<'a> {
    name: String,
    /// SVG attributes.
    stroke: String,
    colour: &'static str,
    rows: Vec<&'a Row>,
}

/// The rows with one `label` make a line.
pub fn render(rows: &[Row], label: impl Fn(&Row) -> String, title: &str, load_unit: &str) -> String {
    let mut series = Vec::<Series>::new();
    for row in rows {
        let (name, colour) = (label(row), COLOURS[series.len() % COLOURS.len()]);
        if let Some(known) = series.iter_mut().find(|series| series.name == name) {
            known.rows.insert(known.rows.partition_point(|it| it.load < row.load), row);
        } else {
            let width = if row.policy == Policy::Usher.name() { 3.0 } else { 1.5 };
            let stroke = format!(r#"stroke="{colour}" stroke-width="{width}""#);
            series.push(Series { name, stroke, colour, rows: vec![row] });
        }
    }

    let title = escape(title);
    let mut svg = vec![
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" role="img""#),
        format!(r#" width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif" font-size="13">"#),
        format!(r#"<title>{title}</title><rect width="100%" height="100%" fill="white"/>"#),
        format!(r#"<text x="16" y="28" font-size="16" font-weight="bold">{title}</text>"#),
    ];
    svg.extend(PANELS.iter().flat_map(|panel| panel.draw(rows, &series, load_unit)));
    for (place, Series { name, stroke, .. }) in series.iter().enumerate() {
        let y = PLOT_TOP + 8.0 + 22.0 * place as f64;
        svg.push(format!(r#"<path d="M{LEGEND_LEFT} {y}h24" {stroke}/>"#));
        svg.push(text(LEGEND_LEFT + 32.0, y + 4.0, "start", name));
    }
    svg.join("\n") + "\n</svg>\n"
}

impl Panel {
    fn draw(&self, rows: &[Row], series: &[Series], load_unit: &str) -> Vec<String> {
        let left = self.left;
        let middle = self.left + PLOT_WIDTH / 2.0;
        let loads = extent(rows.iter().map(|row| row.load));
        let (ticks, height): (_, fn(f64) -> f64) = match self.scale {
            Scale::Percent => (vec![0.0, 25.0, 50.0, 75.0, 100.0], |percent| percent),
            Scale::LogMilliseconds => (log_ticks(extent(rows.iter().map(|row| (self.value)(&row.summary)))), f64::ln),
        };
        let heights = extent(ticks.iter().copied().map(height));
        let x = |load: f64| left + PLOT_WIDTH * share(load, &loads);
        let y = |value: f64| PLOT_BOTTOM - (PLOT_BOTTOM - PLOT_TOP) * share(height(value), &heights);

        let mut svg = vec![
            text(middle, PLOT_TOP - 16.0, "middle", self.title),
            text(middle, PLOT_BOTTOM + 44.0, "middle", &format!("Load ({load_unit})")),
        ];
        for &tick in &ticks {
            let label = match self.scale {
                Scale::Percent => format!("{tick}%"),
                Scale::LogMilliseconds if tick < 1000.0 => format!("{tick} ms"),
                Scale::LogMilliseconds => format!("{} s", tick / 1000.0),
            };
            svg.push(format!(r##"<path d="M{left} {:.1}h{PLOT_WIDTH}" stroke="#ddd"/>"##, y(tick)));
            svg.push(text(left - 10.0, y(tick) + 4.0, "end", &label));
        }
        let mut free_from = f64::MIN;
        for load in series.iter().take(1).flat_map(|series| &series.rows).map(|row| row.load) {
            if x(load) >= free_from {
                svg.push(text(x(load), PLOT_BOTTOM + 22.0, "middle", &load.to_string()));
                free_from = x(load) + PLOT_WIDTH / MAX_TICKS as f64;
            }
        }
        // The first series is drawn last, on top.
        for Series { stroke, colour, rows, .. } in series.iter().rev() {
            let points = rows.iter().map(|row| (x(row.load), y((self.value)(&row.summary))));
            let points = points.filter(|(_, y)| y.is_finite());
            let path: Vec<_> = points.clone().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
            svg.push(format!(r#"<polyline points="{}" fill="none" {stroke}/>"#, path.join(" ")));
            svg.extend(points.map(|(x, y)| format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="{colour}"/>"#)));
        }
        svg
    }
}

fn text(x: f64, y: f64, anchor: &str, content: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{content}</text>"#)
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace(char::is_control, " ")
}

/// From the least value to the greatest, NaN aside.
fn extent(values: impl Iterator<Item = f64>) -> Range<f64> {
    values.fold(f64::NAN..f64::NAN, |range, value| range.start.min(value)..range.end.max(value))
}

fn share(value: f64, range: &Range<f64>) -> f64 {
    (value - range.start) / (range.end - range.start).max(f64::EPSILON)
}

/// The closest round numbers that enclose `range` and are not too many.
fn log_ticks(range: Range<f64>) -> Vec<f64> {
    let ladders: [&[f64]; 4] = [&[1.0, 1.5, 2.0, 3.0, 4.0, 5.0, 7.0], &[1.0, 2.0, 5.0], &[1.0, 3.0], &[1.0]];
    let ticks = ladders.into_iter().map(|steps| {
        let all: Vec<_> = (0..10).flat_map(|power| steps.iter().map(move |step| step * 10f64.powi(power))).collect();
        let first = all.partition_point(|&tick| tick <= range.start).saturating_sub(1);
        let last = all.partition_point(|&tick| tick <= range.end).min(all.len() - 1);
        all[first..=last].to_vec()
    });
    ticks.reduce(|fine, coarse| if fine.len() <= MAX_TICKS { fine } else { coarse }).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_enclose_the_values_at_any_spread() {
        assert_eq!(log_ticks(520.0..1400.0), [500.0, 700.0, 1000.0, 1500.0]);
        assert_eq!(log_ticks(101.0..46_000.0), [100.0, 300.0, 1e3, 3e3, 1e4, 3e4, 1e5]);
        assert_eq!(log_ticks(100.0..100.0), [100.0, 150.0]);
    }
}
