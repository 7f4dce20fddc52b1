// The table of recent picks. It holds still while it is being read.

const PICKS_SHOWN = 40;
const PICK_STYLES = { served: "good", rejected: "warn", failed: "bad", unreachable: "bad", refused: "bad" };

const pickTable = byId("picks");
let latestSearch = 0;

function isBeingRead() {
  return pickTable.querySelector(".costs, :focus-visible") || pickTable.matches(":hover") || holdsSelection(pickTable);
}

const tenths = known((cost) => cost.toLocaleString("en", { minimumFractionDigits: 1, maximumFractionDigits: 1 }));
const heading = (className) => (title) => element("th", className, title);

function costTable(pick) {
  const used = (name) => pick.candidates.some((candidate) => candidate.terms[name] !== 0);
  const terms = Object.keys(pick.candidates[0].terms).filter(used);
  const row = (candidate) =>
    element(
      "tr",
      candidate.address === pick.endpoint ? "chosen" : "",
      textCell("name", candidate.name),
      numberCell(count(candidate.cached_tokens)),
      ...[candidate.cost, ...terms.map((name) => candidate.terms[name])].map((cost) => numberCell(tenths(cost))),
    );
  const titles = ["Cached tokens", "Cost", ...terms.map((name, index) => `${index ? "+" : "="} ${name}`)];
  const head = element("tr", "", heading("")("Candidate"), ...titles.map(heading("number")));
  return element("table", "", head, ...pick.candidates.map(row));
}

function costRow(pick) {
  const facts = {
    "request id": pick.request_id,
    path: pick.path,
    "asked for": pick.asked_model === pick.model ? null : pick.asked_model,
    priority: pick.priority || null,
    prefill: pick.prefill && `${pick.prefill.state} on ${pick.prefill.pod.name}`,
    status: pick.status,
    "tokens in": pick.input_tokens,
    cached: pick.cached_tokens,
    out: pick.output_tokens,
  };
  const fact = ([name, value]) => element("span", "", element("span", "quiet", name), " ", element("bdi", "", value));
  const line = element("p", "", ...Object.entries(facts).filter(([, value]) => value !== null).map(fact));
  const cell = element("td", "", line, pick.candidates.length ? costTable(pick) : "");
  return element("tr", "costs", Object.assign(cell, { colSpan: 99 }));
}

function pickRow(pick) {
  const opener = element("button", "", new Date(pick.time).toLocaleTimeString("en-GB"));
  opener.ariaExpanded = false;
  const row = element(
    "tr",
    "pick",
    element("td", "", opener),
    element("td", "", element("span", `state ${PICK_STYLES[pick.state] ?? "quiet"}`, pick.state)),
    textCell("name", pick.model),
    textCell("name", [pick.prefill?.pod.name, pick.pod ?? pick.endpoint].filter(Boolean).join(" → ") || null),
    textCell("words", pick.why),
    numberCell(count(pick.estimated_prompt_tokens)),
    numberCell(percent(pick.predicted_cached_tokens / pick.estimated_prompt_tokens)),
    numberCell(time(pick.wait_ms)),
    numberCell(element("span", pick.slow ? "warn" : "", time(pick.ttft_ms))),
    numberCell(time(pick.duration_ms)),
  );
  row.addEventListener("click", () => {
    const wasOpen = opener.ariaExpanded === "true";
    if (wasOpen) row.nextSibling.remove();
    else row.after(costRow(pick));
    opener.ariaExpanded = !wasOpen;
    drawPickHint();
  });
  return row;
}

function drawPickHint() {
  byId("pick-hint").textContent = isBeingRead() ? "Held while you read." : "Open one to see its costs.";
}

/** Unless the reader has `asked` for it, an update gives way to the reader. */
async function updatePicks(asked) {
  const filters = Object.entries({ request_id: byId("pick-search").value.trim(), only: byId("pick-only").value });
  const given = filters.filter(([, value]) => value);
  if (asked || !isBeingRead()) {
    const search = ++latestSearch;
    // The pool's update reports a sidecar that is down.
    const found = await load(`debug/picks?${new URLSearchParams([...given, ["limit", PICKS_SHOWN]])}`).catch(() => null);
    if (found && search === latestSearch && (asked || !isBeingRead())) {
      const nothing = emptyRow(given.length ? "No remembered request matches." : "No requests yet.");
      pickTable.tBodies[0].replaceChildren(...(found.picks.length ? found.picks.map(pickRow) : [nothing]));
    }
  }
  drawPickHint();
}

pickTable.tHead.append(
  element(
    "tr",
    "",
    ...["Time", "State", "Model", "Pod", "Why"].map(heading("")),
    ...["Prompt tokens", "Cached", "Wait", "First token", "Duration"].map(heading("number")),
  ),
);
["pick-search", "pick-only"].forEach((id) => byId(id).addEventListener("input", () => updatePicks(true)));
poll(() => updatePicks(false));
