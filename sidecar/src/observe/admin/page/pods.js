// The tiles and the table of pods.

const RATE_SAMPLES = 5;
const STATE_STYLES = { ready: "good", failing: "bad", ejected: "bad", excluded: "warn" };
const CHARTED = ["in_flight", "kv_usage", "cache_hit_ratio"];

let pool = { endpoints: [] };
let podSeries = new Map();
let order = { title: "State", descending: false };
const tileSeries = {};
const recentTotals = [];

const podKey = (pod) => `${pod.name} ${pod.address}`;
const collator = new Intl.Collator("en", { numeric: true });

/** How much each total has grown over the last few samples. */
function growth(totals) {
  if (totals.requests < recentTotals.at(-1)?.requests) recentTotals.length = 0; // The sidecar has restarted.
  recentTotals.push({ ...totals, seconds: performance.now() / 1000 });
  if (recentTotals.length > RATE_SAMPLES + 1) recentTotals.shift();
  const [first, last] = [recentTotals[0], recentTotals.at(-1)];
  return Object.fromEntries(Object.keys(last).map((name) => [name, last[name] - first[name]]));
}

function drawTiles() {
  const { ready, total, queue } = pool;
  const grown = growth(pool.totals);
  const tile = (title, value, format, { note = "", style = "", top } = {}) => {
    const series = (tileSeries[title] ??= []);
    extend(series, value);
    const figure = element("div", "", element("strong", style, format(value)), element("span", "quiet", note));
    const peak = Math.max(1, ...series.filter(Number.isFinite));
    return element("div", "tile", element("div", "quiet", title), figure, chart(series, top ?? 1.1 * peak));
  };
  byId("tiles").replaceChildren(
    tile("Ready", ready, known(() => `${ready}/${total}`), { style: !ready ? "bad" : ready < total ? "warn" : "" }),
    tile("Requests a second", grown.requests / grown.seconds, known((rate) => rate.toFixed(1)), {
      note: grown.errors ? `${percent(grown.errors / grown.requests)} errors` : "",
      style: grown.errors ? "bad" : "",
    }),
    tile("Time to first token", grown.ttft_sum_ms / grown.ttft_count, time, { note: "mean" }),
    tile("Cache hits", grown.predicted_cached_tokens / grown.estimated_prompt_tokens, percent, {
      note: "predicted",
      top: 1,
    }),
    tile("In flight", queue.in_flight, count),
    tile("Queued", queue.requests, count, { note: queue.requests ? `oldest ${time(queue.longest_wait_ms)}` : "" }),
  );
}

const roleColumn = { title: "Role", isText: true, value: (pod) => pod.role, cell: (pod) => element("td", "", pod.role) };

function podColumns() {
  const busiest = Math.max(1, ...[...podSeries.values()].map((series) => Math.max(...series.in_flight)));
  const number = (title, value, format) => ({ title, value, cell: (pod) => numberCell(format(value(pod))) });
  const charted = (title, field, format, top) => ({
    title,
    value: (pod) => pod[field],
    cell: (pod) => numberCell(chart(podSeries.get(podKey(pod))[field], top), element("span", "", format(pod[field]))),
  });
  const customNames = new Set(pool.endpoints.flatMap((pod) => Object.keys(pod.custom)));
  return [
    { title: "Pod", isText: true, value: (pod) => pod.name, cell: nameCell },
    { title: "State", isText: true, value: (pod) => `${pod.state} ${pod.metrics_error ? 0 : 1}`, cell: stateCell },
    ...(pool.endpoints.some((pod) => pod.role !== "decode") ? [roleColumn] : []),
    charted("In flight", "in_flight", count, busiest),
    number("Waiting", (pod) => pod.waiting, count),
    number("Running", (pod) => pod.running, count),
    charted("KV usage", "kv_usage", percent, 1),
    charted("Cache hits", "cache_hit_ratio", percent, 1),
    { title: "Cache", isText: true, value: cacheSource, cell: cacheCell },
    number("Prefill tokens/s", (pod) => pod.prefill_tokens_per_second, count),
    ...[...customNames].map((name) => number(name, (pod) => pod.custom[name], decimal)),
    number("Metrics age", (pod) => pod.metrics_age_ms, time),
  ];
}

function nameCell(pod) {
  const address = pod.address && pod.address !== pod.name ? ` ${pod.address}` : "";
  const cell = element("td", "name", pod.name, element("span", "quiet", address));
  cell.title = [pod.name, pod.address, pod.node, pod.models?.join(", ")].filter(Boolean).join("\n");
  return cell;
}

function stateCell(pod) {
  const reason = pod.reason ?? (pod.metrics_error && `no metrics: ${pod.metrics_error}`) ?? "";
  const state = element("span", `state ${STATE_STYLES[pod.state]}`, pod.state);
  return Object.assign(element("td", "words", state, " ", element("span", "quiet", reason)), { title: reason });
}

const cacheSource = ({ cache }) => (cache ? (cache.known ? "known" : "inferred") : UNKNOWN);

function cacheCell(pod) {
  const error = Number.isFinite(pod.cache?.prediction_error) ? ` ±${percent(pod.cache.prediction_error)}` : "";
  return Object.assign(element("td", "", cacheSource(pod), element("span", "quiet", error)), { title: pod.cache?.reason ?? "" });
}

function rankRow(rank, columns) {
  const figures = {
    "In flight": count(rank.in_flight),
    Waiting: count(rank.waiting),
    Running: count(rank.running),
    "KV usage": percent(rank.kv_usage),
    "Cache hits": percent(rank.cache_hit_ratio),
  };
  const cell = ({ title }) => (title === "Cache" ? cacheCell(rank) : numberCell(figures[title] ?? ""));
  return element("tr", "rank quiet", element("td", "", `↳ rank ${rank.rank}`), ...columns.slice(1).map(cell));
}

function drawPodHeadings(columns) {
  const head = byId("pods").tHead;
  const titles = JSON.stringify(columns.map((column) => column.title));
  // They stay, so that a click or the keyboard's focus outlives an update.
  if (head.dataset.titles !== titles) {
    head.dataset.titles = titles;
    const heading = ({ title, isText }) => {
      const button = element("button", "", title);
      button.addEventListener("click", () => {
        order = { title, descending: order.title === title ? !order.descending : !isText };
        drawPods();
      });
      return element("th", isText ? "" : "number", button);
    };
    head.replaceChildren(element("tr", "", ...columns.map(heading)));
  }
  for (const cell of head.rows[0].cells) {
    cell.ariaSort = cell.textContent !== order.title ? null : order.descending ? "descending" : "ascending";
  }
}

function drawPods() {
  const columns = podColumns();
  drawPodHeadings(columns);
  const wanted = byId("pod-filter").value.trim().toLowerCase();
  const words = (pod) => [pod.name, pod.address, pod.node, pod.state, pod.role, pod.reason, pod.models].join(" ").toLowerCase();
  const { value, isText } = columns.find((column) => column.title === order.title) ?? columns[0];
  const compare = (a, b) => (isText ? collator.compare(value(a), value(b)) : (value(a) ?? -1) - (value(b) ?? -1));
  const pods = pool.endpoints
    .filter((pod) => words(pod).includes(wanted))
    .sort((a, b) => (order.descending ? -1 : 1) * compare(a, b) || collator.compare(podKey(a), podKey(b)));
  const rows = pods.flatMap((pod) => [
    element("tr", "pod", ...columns.map((column) => column.cell(pod))),
    ...pod.ranks.map((rank) => rankRow(rank, columns)),
  ]);
  byId("pods").tBodies[0].replaceChildren(...(rows.length ? rows : [emptyRow(wanted ? "No pod matches." : "No pods.")]));
  byId("pod-count").textContent = wanted ? `${pods.length} of ${pool.endpoints.length}` : "Charts show the last minute.";
}

async function updatePool() {
  try {
    pool = await load("debug/endpoints");
  } catch (error) {
    return showFailure(error);
  }
  showFailure(null);
  showBanner("problem", pool.problem);
  document.title = `${count(pool.ready)}/${count(pool.total)} ready · usher`;
  byId("gateway").textContent = `on ${pool.gateway}`;
  podSeries = new Map(pool.endpoints.map((pod) => [podKey(pod), podSeries.get(podKey(pod)) ?? {}]));
  for (const pod of pool.endpoints) {
    CHARTED.forEach((field) => extend((podSeries.get(podKey(pod))[field] ??= []), pod[field]));
  }
  drawTiles();
  if (!holdsSelection(byId("pods"))) drawPods();
}

byId("pod-filter").addEventListener("input", drawPods);
poll(updatePool);
