// The table of requests. While it is being read it takes no new rows, but those that it has stay true.

const PAGE_OF_PICKS = 20;
const MOST_PICKS = 1000;
const PICK_STYLES = { served: "good", waiting: "warn", rejected: "warn", failed: "bad", unreachable: "bad", refused: "bad" };

let listed = { picks: [], matches: 0, terms: {} };
let pickLimit = PAGE_OF_PICKS;
let latestSearch = 0;
/** The reader has asked for another list, which comes even though this one is being read. */
let isListOutdated = true;
const openedPicks = new Set();
/** The columns that have had something to show. They stay, so that the table does not jump. */
const usedColumns = new Set();

const isOpen = (pick) => ["waiting", "running"].includes(pick.state);

function isBeingRead() {
  const table = byId("picks");
  return table.querySelector(".costs, :focus-visible") || table.matches(":hover") || table.contains(selected);
}

function openerCell() {
  const button = element("button");
  const draw = (pick) => {
    write(button, clock(new Date(pick.time)));
    set(button, "ariaExpanded", String(openedPicks.has(pick.id)));
  };
  return { node: element("td", "", button), draw };
}

function pickColumns() {
  if (new Set(listed.picks.map((pick) => pick.model).filter(Boolean)).size > 1) usedColumns.add("model");
  if (listed.picks.some((pick) => pick.tenant)) usedColumns.add("tenant");
  const ifUsed = (title, field) => (usedColumns.has(field) ? [{ title, className: "name extra", text: (pick) => pick[field] ?? UNKNOWN }] : []);
  const extra = (title, source, text, style) => ({ title, source, className: "number extra", text, style });
  const route = (pick) => [pick.prefill?.pod.name, pick.pod ?? pick.endpoint].filter(Boolean).join(" → ") || UNKNOWN;
  return [
    { title: "Time", cell: openerCell },
    { title: "State", text: (pick) => pick.state, style: (pick) => `state ${PICK_STYLES[pick.state] ?? "quiet"}` },
    ...ifUsed("Tenant", "tenant"),
    ...ifUsed("Model", "model"),
    { title: "Pod", className: "name", text: route },
    { title: "Why", className: "words", text: (pick) => pick.why },
    extra("Prompt", "tokens, estimated", (pick) => count(pick.estimated_prompt_tokens)),
    extra("Cached", "predicted", (pick) => percent((pick.predicted_cached_tokens ?? NaN) / pick.estimated_prompt_tokens)),
    extra("Wait", "in usher", (pick) => time(pick.wait_ms)),
    extra("First token", "from arrival", (pick) => time(pick.ttft_ms), (pick) => (pick.slow ? "warn" : "")),
    extra("Duration", "from arrival", (pick) => time(pick.duration_ms)),
  ];
}

function facts(pick) {
  const all = {
    "request id": pick.request_id,
    path: pick.path,
    model: pick.model,
    "asked for": pick.asked_model === pick.model ? null : pick.asked_model,
    tenant: pick.tenant,
    priority: pick.priority || null,
    rank: pick.rank,
    prefill: pick.prefill && `${pick.prefill.state} on ${pick.prefill.pod.name}`,
    status: pick.status,
    "first token": pick.ttft_ms && time(pick.ttft_ms),
    duration: isOpen(pick) ? null : time(pick.duration_ms),
    "reported tokens in": pick.input_tokens,
    "of which cached": pick.cached_tokens,
    "tokens out": pick.output_tokens,
    note: pick.note,
  };
  return Object.entries(all).filter(([, value]) => value !== null);
}

function factView([name]) {
  const value = element("bdi");
  return { node: element("span", "", element("span", "quiet", name), " ", value), draw: ([, text]) => write(value, String(text)) };
}

/** What each candidate would have cost, and what the terms mean. */
function costTable(pick) {
  const terms = Object.keys(pick.candidates[0].terms).filter((name) => pick.candidates.some((it) => it.terms[name] !== 0));
  const unit = listed.cost_unit ? ` ${listed.cost_unit}` : "";
  const number = (tag) => (text) => element(tag, "number", text);
  const row = (candidate) =>
    element(
      "tr",
      candidate.address === pick.endpoint ? "chosen" : "",
      element("td", "name", candidate.name),
      number("td")(count(candidate.cached_tokens)),
      ...[candidate.cost, ...terms.map((name) => candidate.terms[name])].map((cost) => number("td")(tenths(cost) + unit)),
    );
  const titles = ["Cached tokens", "Cost", ...terms.map((name, index) => `${index ? "+" : "="} ${name}`)];
  const head = element("tr", "", element("th", "", "Best candidates"), ...titles.map(number("th")));
  const meanings = {
    cost: unit ? "The delay that the request would suffer and cause. The lowest wins." : "The policy's score. The lowest wins.",
    ...Object.fromEntries(terms.map((name) => [name, listed.terms[name] ?? ""])),
  };
  const glossary = Object.entries(meanings).flatMap(([name, text]) => [element("dt", "", name), element("dd", "quiet", text)]);
  return [element("div", "scroll", element("table", "", head, ...pick.candidates.map(row))), element("dl", "", ...glossary)];
}

function pickDetails() {
  const [line, costs] = [element("p"), element("div")];
  const factList = new KeyedList(line, ([name]) => name, factView);
  let costsOf;
  const draw = (pick) => {
    factList.draw(facts(pick));
    if (pick.candidates.length && costsOf !== pick.endpoint) costs.replaceChildren(...costTable(pick));
    costsOf = pick.candidates.length ? pick.endpoint : undefined;
  };
  return { node: element("tr", "costs", wideCell(element("div", "", line, costs))), draw };
}

function pickRows(columns, { id }) {
  const own = tableRow("pick", columns);
  const node = element("tbody", "", own.node);
  let details;
  own.node.addEventListener("click", () => {
    if (own.node.contains(selected)) return;
    if (!openedPicks.delete(id)) openedPicks.add(id);
    drawPicks();
  });
  const draw = (pick) => {
    own.draw(pick);
    if (openedPicks.has(id) && !details) node.append((details = pickDetails()).node);
    if (!openedPicks.has(id)) details = details?.node.remove();
    details?.draw(pick);
  };
  return { node, draw };
}

const pickTable = new Table(byId("picks"), (pick) => pick.id, pickRows);

function drawPicks() {
  const { picks, matches } = listed;
  const isFiltered = settings.has("pick-search") || settings.has("pick-only");
  pickTable.draw(pickColumns(), picks, isFiltered ? "No remembered request matches." : "No requests yet.");
  openedPicks.forEach((id) => picks.some((pick) => pick.id === id) || openedPicks.delete(id));
  const extent = matches > picks.length ? `The newest ${count(picks.length)} of ${count(matches)}. ` : "";
  if (isBeingRead()) write(byId("pick-count"), `${extent}Held while you read: newer requests are not listed.`, "warn");
  else write(byId("pick-count"), `${extent}${picks.length ? "Open one to see its costs." : ""}`, "quiet");
  set(byId("pick-more"), "hidden", !extent || pickLimit >= MOST_PICKS);
}

/** Reads a new list, or else the news of the open requests in the one that is held. */
async function loadPicks(load) {
  const search = ++latestSearch;
  const ask = (query) => load(`debug/picks?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`);
  if (isListOutdated || !isBeingRead()) {
    const found = await ask({ search: settings.get("pick-search"), only: settings.get("pick-only"), limit: pickLimit });
    if (search !== latestSearch) return;
    if (isListOutdated || !isBeingRead()) return void ([listed, isListOutdated] = [found, false]);
  }
  const ids = listed.picks.filter(isOpen).map((pick) => pick.id);
  if (!ids.length) return;
  const { picks, terms } = await ask({ ids: ids.join(), limit: MOST_PICKS });
  const news = new Map(picks.map((pick) => [pick.id, pick]));
  const forgotten = (pick) => (isOpen(pick) ? { ...pick, state: "forgotten", duration_ms: null } : pick);
  if (search !== latestSearch) return;
  listed = { ...listed, picks: listed.picks.map((pick) => news.get(pick.id) ?? forgotten(pick)), terms: { ...listed.terms, ...terms } };
}

/** `reload` is called when the reader asks for another list. */
function bindPicks(reload) {
  const ask = (limit) => {
    [pickLimit, isListOutdated] = [limit, true];
    reload();
  };
  ["pick-search", "pick-only"].forEach((id) => bind(id, () => ask(PAGE_OF_PICKS)));
  byId("pick-more").addEventListener("click", () => ask(Math.min(5 * pickLimit, MOST_PICKS)));
}
