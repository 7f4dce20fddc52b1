// What both tables need. Everything is built from text nodes, so a name can never become markup.

const PERIOD_MS = 1000;
const SAMPLES = 60;
const UNKNOWN = "–";

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** A cell that may be cut short, and shows all of its text under the pointer. */
function textCell(className, text) {
  return Object.assign(element("td", className, text ?? UNKNOWN), { title: text ?? "" });
}

const numberCell = (...children) => element("td", "number", ...children);

function emptyRow(text) {
  return element("tr", "", Object.assign(element("td", "empty quiet", text), { colSpan: 99 }));
}

const known = (format) => (value) => (Number.isFinite(value) ? format(value) : UNKNOWN);
const count = known((value) => Math.round(value).toLocaleString("en"));
const decimal = known((value) => value.toLocaleString("en", { maximumFractionDigits: Math.abs(value) < 100 ? 2 : 0 }));
const percent = known((value) => `${Math.round(100 * value)}%`);
const time = known((ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`));

/** Adds to a series of the last minute. */
function extend(series, value) {
  series.push(value);
  if (series.length > SAMPLES) series.shift();
}

/** A small chart from 0 to `top`, with a gap where a value is unknown. */
function chart(series, top) {
  const shape = (tag, attributes) => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    Object.entries(attributes).forEach(([name, value]) => node.setAttribute(name, value));
    return node;
  };
  const runs = [[]];
  series.forEach((value, index) => {
    if (!Number.isFinite(value)) return runs.push([]);
    runs.at(-1).push([index + SAMPLES - series.length, (19 - 18 * Math.min(value / top, 1)).toFixed(1)]);
  });
  const drawn = runs.filter((run) => run.length > 0);
  const svg = shape("svg", { viewBox: `0 0 ${SAMPLES - 1} 20`, preserveAspectRatio: "none", "aria-hidden": true });
  svg.append(
    shape("path", { class: "area", d: drawn.map((run) => `M${run[0][0]},20L${run.join("L")}V20Z`).join("") }),
    shape("path", { class: "line", d: drawn.map((run) => `M${run.join("L")}`).join("") }),
  );
  return svg;
}

/** Whether drawing `node` again would take away text that the reader is selecting. */
function holdsSelection(node) {
  const selection = getSelection();
  return !selection.isCollapsed && node.contains(selection.anchorNode);
}

function showBanner(id, text) {
  byId(id).hidden = !text;
  if (byId(id).textContent !== (text ?? "")) byId(id).textContent = text ?? "";
}

async function load(path) {
  const reply = await fetch(path, { signal: AbortSignal.timeout(10 * PERIOD_MS) });
  if (!reply.ok) throw new Error(`it answered ${reply.status}`);
  return reply.json();
}

let paused = false;
byId("pause").addEventListener("click", ({ target }) => {
  paused = !paused;
  target.textContent = paused ? "Resume" : "Pause";
  target.ariaPressed = paused;
});

function showFailure(error) {
  showBanner("offline", error && `No news from the sidecar (${error.message}). What is shown is old.`);
  document.querySelector("main").classList.toggle("stale", Boolean(error));
}

/** Calls `update` for ever, one call at a time, while somebody is looking. */
async function poll(update) {
  for (;;) {
    const period = new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
    if (!paused && !document.hidden) await update();
    await period;
  }
}
