// The table of pods. What is wrong comes first, with its whole cause.

const CHARTED = ["in_flight", "kv_usage", "cache_hit_ratio"];

let pods = [];
let podSeries = new Map();
let busiest = 1;

const podKey = (pod) => `${pod.name} ${pod.address}`;
const collator = new Intl.Collator("en", { numeric: true });

const isDown = (pod) => ["failing", "ejected"].includes(pod.state);
const podStyle = (pod) => (isDown(pod) ? "bad" : pod.reason || pod.warning ? "warn" : "good");
const urgency = (pod) => (isDown(pod) ? 0 : pod.warning ? 1 : pod.reason ? 2 : 3);
const byUrgency = (a, b) => urgency(a) - urgency(b) || (urgency(a) < 3 ? (b.waiting ?? 0) - (a.waiting ?? 0) : 0);

const sightWatcher = new IntersectionObserver(
  (entries) => entries.forEach(({ target, isIntersecting }) => target.onSight(isIntersecting)),
  { rootMargin: "100px", scrollMargin: "100px" },
);

/** Out of sight a pod is drawn only when its state changes, which keeps a large pool cheap. It catches up as it comes near. */
function whileInSight({ node, draw }) {
  let [latest, drawnState, isSeen] = [null, null, false];
  node.onSight = (seen) => {
    isSeen = seen;
    node.classList.toggle("unseen", !seen);
    if (seen) draw(latest);
  };
  sightWatcher.observe(node);
  const drawIfNeeded = (pod) => {
    const state = `${pod.state} ${pod.reason} ${pod.warning}`;
    if (isSeen || state !== drawnState) draw(pod);
    [latest, drawnState] = [pod, state];
  };
  return { node, draw: drawIfNeeded };
}

function chartCell(className, field, format, top) {
  const [graph, text] = [chart(), element("span")];
  const draw = (pod) => {
    write(text, format(pod[field]));
    graph.draw(podSeries.get(podKey(pod))?.[field] ?? [], top());
  };
  return { node: element("td", className, graph.node, text), draw };
}

function nameCell() {
  const [name, address] = [element("span"), element("span", "quiet extra")];
  const node = element("td", "name", name, address);
  const draw = (pod) => {
    write(name, pod.name);
    write(address, pod.address && pod.address !== pod.name ? ` ${pod.address}` : "");
    set(node, "title", [pod.node, pod.models?.slice(0, 20).join(", ")].filter(Boolean).join("\n"));
  };
  return { node, draw };
}

function cacheText({ cache }) {
  if (!cache) return UNKNOWN;
  const error = Number.isFinite(cache.prediction_error) ? ` ±${percent(cache.prediction_error)}` : "";
  return `${cache.known ? "KV events" : "inferred"}${error}`;
}

function cacheCell() {
  const { node, draw } = textCell("extra", cacheText);
  return { node, draw: (pod) => (draw(pod), set(node, "title", pod.cache?.reason ?? "")) };
}

/** A column that would say the same of every pod is left out. */
function podColumns() {
  const words = (title, source, text) => ({ title, source, className: "extra", text, compare: (a, b) => collator.compare(text(a), text(b)) });
  const number = (title, source, value, format, className = "number") => ({
    title,
    source,
    className,
    text: (pod) => format(value(pod)),
    compare: (a, b) => (value(b) ?? -1) - (value(a) ?? -1),
  });
  const extra = (title, source, value, format) => number(title, source, value, format, "number extra");
  const charted = (title, source, field, format, top, className = "number") => ({
    ...number(title, source, (pod) => pod[field], format, className),
    cell: () => chartCell(className, field, format, top),
  });
  const ifVaried = (column, value = column.text) => (new Set(pods.map(value).filter(Boolean)).size > 1 ? [column] : []);
  const customNames = new Set(pods.flatMap((pod) => Object.keys(pod.custom)));
  return [
    { ...words("Pod", "", (pod) => pod.name), className: "", cell: nameCell },
    { title: "State", text: (pod) => pod.state ?? "", style: (pod) => (pod.state ? `state ${podStyle(pod)}` : ""), compare: byUrgency },
    ...ifVaried(words("Model", "", (pod) => pod.base_models?.join(", ") ?? "")),
    ...ifVaried(words("Role", "", (pod) => pod.role ?? "")),
    charted("In flight", "usher, now", "in_flight", count, () => busiest),
    number("Waiting", "engine, now", (pod) => pod.waiting, count),
    extra("Running", "engine, now", (pod) => pod.running, count),
    charted("KV usage", "engine, now", "kv_usage", percent, () => 1),
    charted("Cache hits", "predicted, last prompts", "cache_hit_ratio", percent, () => 1, "number extra"),
    { ...words("Cache", "source, and error", cacheText), cell: cacheCell },
    extra("Prefill", "tokens/s, learnt", (pod) => pod.prefill_tokens_per_second, count),
    ...[...customNames].map((name) => extra(name, "exporter", (pod) => pod.custom?.[name], decimal)),
    extra("Metrics", "age", (pod) => pod.metrics_age_ms, time),
  ];
}

/** A pod's own row, the cause of its trouble, and a row for each of its ranks. */
function podRows(columns) {
  const [own, cause, ranks] = [tableRow("pod", columns), element("div"), []];
  const causeRow = element("tr", "cause", wideCell(cause));
  const node = element("tbody", "", own.node, causeRow);
  const draw = (pod) => {
    own.draw(pod);
    write(cause, pod.reason ?? pod.warning ?? "", `wide ${podStyle(pod)}`);
    set(causeRow, "hidden", !cause.textContent);
    ranks.splice(pod.ranks.length).forEach((row) => row.node.remove());
    pod.ranks.forEach((rank, index) => {
      if (!ranks[index]) node.append((ranks[index] = tableRow("rank quiet", columns)).node);
      ranks[index].draw({ ...rank, name: `↳ rank ${rank.rank}` });
    });
  };
  return { node, draw };
}

const sortedBy = () => settings.get("sort") ?? "State";

function sortButton({ title }) {
  const button = element("button", "", title);
  button.addEventListener("click", () => {
    remember({ reversed: sortedBy() === title && !settings.has("reversed") ? "yes" : "", sort: title });
    drawPods();
  });
  return button;
}

const podTable = new Table(byId("pods"), podKey, (columns) => whileInSight(podRows(columns)), sortButton);

function drawPods() {
  const columns = podColumns();
  const wanted = settings.get("pod-filter")?.toLowerCase();
  const words = (pod) => [pod.name, pod.address, pod.node, pod.state, pod.role, pod.reason, pod.warning, pod.models, pod.findings].join(" ");
  const order = columns.find((column) => column.title === sortedBy()) ?? columns[1];
  const sign = settings.has("reversed") ? -1 : 1;
  const shown = pods
    .filter((pod) => !wanted || words(pod).toLowerCase().includes(wanted))
    .sort((a, b) => sign * order.compare(a, b) || collator.compare(podKey(a), podKey(b)));
  podTable.draw(columns, shown, wanted ? "No pod matches." : "No pods.");
  columns.forEach((column, index) => {
    const isDescending = column.className?.includes("number") ? sign > 0 : sign < 0;
    set(byId("pods").tHead.rows[0].cells[index], "ariaSort", column !== order ? null : isDescending ? "descending" : "ascending");
  });
  write(byId("pod-count"), wanted ? `${shown.length} of ${pods.length} match.` : "Charts show the last minute.");
}

function takePods(pool, now) {
  const codes = ({ name }) => pool.findings.filter((finding) => Object.hasOwn(finding.pods, name)).map(({ code }) => code);
  pods = pool.endpoints.map((pod) => ({ ...pod, findings: codes(pod) }));
  const withSeries = (pod) => {
    const series = podSeries.get(podKey(pod)) ?? {};
    CHARTED.forEach((field) => extend((series[field] ??= []), now, pod[field]));
    return [podKey(pod), series];
  };
  podSeries = new Map(pods.map(withSeries));
  busiest = Math.max(1, ...[...podSeries.values()].map((series) => peak(series.in_flight)));
}
