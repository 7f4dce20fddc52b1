// The table of requests.

const PICK_STYLES = { served: "good", waiting: "warn", rejected: "warn", failed: "bad", unreachable: "bad", refused: "bad" };

/** The columns that have had something to show. They stay, so that the table does not jump. */
const usedColumns = new Set();

function pickColumns() {
  if (new Set(listed.picks.map((pick) => pick.model).filter(Boolean)).size > 1) usedColumns.add("model");
  if (listed.picks.some((pick) => pick.tenant)) usedColumns.add("tenant");
  const ifUsed = (title, field) => (usedColumns.has(field) ? [{ title, className: "name extra", text: (pick) => pick[field] ?? UNKNOWN }] : []);
  const extra = (title, source, text, style) => ({ title, source, className: "number extra", text, style });
  const hasFailedPrefill = (pick) => pick.prefill?.state === "failed";
  const prefiller = (pick) => pick.prefill && pick.prefill.pod.name + (hasFailedPrefill(pick) ? " (failed)" : "");
  const route = (pick) => [prefiller(pick), pick.pod ?? pick.endpoint].filter(Boolean).join(" → ") || UNKNOWN;
  return [
    { title: "Time", cell: () => openerCell("pick", (pick) => pick.id, (pick) => clock(new Date(pick.time))) },
    { title: "State", text: (pick) => pick.state, style: (pick) => `state ${PICK_STYLES[pick.state] ?? "quiet"}` },
    ...ifUsed("Tenant", "tenant"),
    ...ifUsed("Model", "model"),
    { title: "Pod", className: "name", text: route, style: (pick) => (hasFailedPrefill(pick) ? "bad" : "") },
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
  const head = element("tr", "", element("th", "", pick.prefill ? "Best for decoding" : "Best candidates"), ...titles.map(number("th")));
  const meanings = {
    cost: unit ? "The delay that the request would suffer and cause. The lowest wins." : "The policy's score. The lowest wins.",
    ...Object.fromEntries(terms.map((name) => [name, listed.terms[name] ?? ""])),
  };
  const glossary = Object.entries(meanings).flatMap(([name, text]) => [element("dt", "", name), element("dd", "quiet", text)]);
  return [element("div", "scroll", element("table", "", head, ...pick.candidates.map(row))), element("dl", "", ...glossary)];
}

function pickDetails() {
  const [line, times, costs] = [element("p"), timesView(), element("div")];
  const factList = new KeyedList(line, ([name]) => name, factView);
  let costsOf;
  const draw = (pick) => {
    factList.draw(facts(pick));
    times.draw(pick.times, pick.advice);
    if (pick.candidates.length && costsOf !== pick.endpoint) costs.replaceChildren(...costTable(pick));
    costsOf = pick.candidates.length ? pick.endpoint : undefined;
  };
  return { node: element("tr", "details costs", wideCell(element("div", "", line, times.node, costs))), draw };
}

const pickTable = new Table(byId("picks"), (pick) => pick.id, (columns, { id }) => openingRows("pick", id, columns, pickDetails));

function drawPicks() {
  const { picks, matches } = listed;
  const isFiltered = settings.has("pick-search") || settings.has("pick-only");
  pickTable.draw(pickColumns(), picks, isFiltered ? "No remembered request matches." : "No requests yet.");
  const extent = matches > picks.length ? `The newest ${count(picks.length)} of ${count(matches)}. ` : "";
  if (isBeingRead() && !settings.has("paused")) write(byId("pick-count"), `${extent}Held while you read: newer requests are not listed.`, "warn");
  else write(byId("pick-count"), `${extent}${picks.length ? "Open one to see where its time went." : ""}`, "quiet");
  set(byId("pick-more"), "hidden", !extent || pickLimit() >= MOST_PICKS);
}
