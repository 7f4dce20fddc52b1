// Which requests are listed. While the list is being read it takes no new rows, but those that it has stay true.

const PAGE_OF_PICKS = 20;
const MOST_PICKS = 1000;
const DEADLINE_MS = 10_000;

let listed = { picks: [], matches: 0, terms: {} };
let latestSearch = 0;
/** The reader has asked for another list, which comes even though this one is being read. */
let isListOutdated = true;

const isOpen = (pick) => ["waiting", "running"].includes(pick.state);
const pickLimit = () => Math.min(Math.max(parseInt(settings.get("pick-limit")) || 0, PAGE_OF_PICKS), MOST_PICKS);

async function load(path) {
  const reply = await fetch(path, { signal: AbortSignal.timeout(DEADLINE_MS) });
  if (!reply.ok) throw new Error(`it answered ${reply.status}`);
  return reply.json();
}

const ask = (query) => load(`debug/picks?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`);

function isBeingRead() {
  const table = byId("picks");
  return openRows("pick").length || table.querySelector(":focus-visible") || table.matches(":hover") || table.contains(selected);
}

/** The sidecar's own test, for the requests of a paused page. */
function isWanted(pick) {
  const texts = [pick.request_id, pick.model, pick.pod, pick.prefill?.pod.name, pick.tenant];
  const wanted = settings.get("pick-search")?.toLowerCase();
  const isOfKind = { open: isOpen(pick), slow: pick.slow, failed: pick.failed }[settings.get("pick-only")] ?? true;
  return isOfKind && (!wanted || texts.some((text) => text?.toLowerCase().includes(wanted)));
}

/** A list with more picks, newest first. Of a pick that both have, its own copy stays. */
function merged(list, { picks, terms }) {
  const all = new Map([...picks, ...list.picks].map((pick) => [pick.id, pick]));
  return { ...list, picks: [...all.values()].sort((a, b) => b.time.localeCompare(a.time)), terms: { ...list.terms, ...terms } };
}

/** A row that is no longer listed cannot be open. */
function setList(list) {
  [listed, isListOutdated] = [list, false];
  openRows("pick").forEach((id) => list.picks.some((pick) => pick.id === id) || setOpen("pick", id, false));
}

function listFrom(all) {
  const wanted = all.picks.filter(isWanted);
  const picks = wanted.filter((pick, index) => index < pickLimit() || openRows("pick").includes(pick.id));
  latestSearch++;
  setList({ ...all, picks, matches: wanted.length });
}

/** All that the sidecar remembers, but for what has come since this list was read and would be on it. */
async function wholeList() {
  const { picks, ...rest } = await ask({ limit: MOST_PICKS }).catch(() => listed);
  const isNewer = (pick) => !isListOutdated && isWanted(pick) && pick.time > (listed.picks[0]?.time ?? "");
  return merged({ ...rest, picks: listed.picks }, { picks: picks.filter((pick) => !isNewer(pick)), terms: listed.terms });
}

/** Reads a new list, or else the news of the open requests in the one that is held. */
async function loadPicks() {
  const search = ++latestSearch;
  const query = { search: settings.get("pick-search"), only: settings.get("pick-only"), limit: pickLimit() };
  if (isListOutdated || !isBeingRead()) {
    const opened = openRows("pick").filter((id) => /^[0-9a-f]{1,16}-\d{1,19}$/.test(id));
    let found = await ask(query);
    if (opened.length) found = merged(found, await ask({ ...query, ids: opened.join() }));
    if (search !== latestSearch) return;
    if (isListOutdated || !isBeingRead()) return setList(found);
  }
  const ids = listed.picks.filter(isOpen).map((pick) => pick.id);
  if (!ids.length) return;
  const { picks, terms } = await ask({ ids: ids.join(), limit: MOST_PICKS });
  const news = new Map(picks.map((pick) => [pick.id, pick]));
  const forgotten = (pick) => (isOpen(pick) ? { ...pick, state: "forgotten", duration_ms: null } : pick);
  if (search !== latestSearch) return;
  listed = { ...listed, picks: listed.picks.map((pick) => news.get(pick.id) ?? forgotten(pick)), terms: { ...listed.terms, ...terms } };
}
