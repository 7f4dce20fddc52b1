// Small charts of the last minute.

const CHART_MS = 60_000;
/** No line is drawn between two samples that are further apart than this. */
const GAP_MS = 2500;

/** Adds a sample to a series, and drops those that are too old to show. */
function extend(series, now, value) {
  series.push({ at: now, value });
  while (series[0].at < now - CHART_MS) series.shift();
}

const peak = (series) => series.reduce((most, { value }) => (value > most ? value : most), 1);

function shape(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => node.setAttribute(name, value));
  return node;
}

function chart() {
  const [area, line] = ["area", "line"].map((name) => shape("path", { class: name }));
  const node = shape("svg", { viewBox: "0 0 60 20", preserveAspectRatio: "none", "aria-hidden": true });
  node.append(area, line);

  /** From 0 to `top`, with a gap wherever a value or a sample is missing. */
  function draw(series, top) {
    const runs = [];
    series.forEach(({ at, value }, index) => {
      if (!Number.isFinite(value)) return;
      const last = series[index - 1];
      if (!Number.isFinite(last?.value) || at - last.at > GAP_MS) runs.push([]);
      const x = 60 - (60 * (series.at(-1).at - at)) / CHART_MS;
      runs.at(-1).push([x.toFixed(1), (19 - 18 * Math.min(value / top, 1)).toFixed(1)]);
    });
    area.setAttribute("d", runs.map((run) => `M${run[0][0]},20L${run.join("L")}V20Z`).join(""));
    line.setAttribute("d", runs.map((run) => `M${run.join("L")}`).join(""));
  }
  return { node, draw };
}
