// Keeps the page up to date, and says so when it is not.

const PERIOD_MS = 1000;
const STALE_MS = 3000;

let lastNews = { at: Date.now(), pool: null };
let failure = null;
/** What a paused page shows: its news, and every request of that time. The tab's storage keeps it over a reload. */
let still = null;

const isPaused = () => settings.has("paused");

function liveTitle({ ready, total, findings: [worst] }) {
  return `${worst ? `⚠ ${worst.code.replaceAll("_", " ")} · ` : ""}${count(ready)}/${count(total)} ready`;
}

/** The banner and the tab's title say why figures are old. Unless the reader has paused them, they lose their colour. */
function drawLiveness() {
  const isStale = isPaused() || failure !== null || Date.now() - lastNews.at > STALE_MS;
  const cause = isPaused() ? "Paused." : `No news from the sidecar (${failure?.message ?? "it does not answer"}).`;
  write(byId("offline"), lastNews.pool ? `${cause} What is shown is from ${clock(lastNews.at)}.` : cause);
  set(byId("offline"), "hidden", !isStale);
  document.querySelector("main").classList.toggle("stale", isStale && !isPaused());
  write(byId("pause"), isPaused() ? "Resume" : "Pause");
  set(byId("pause"), "ariaPressed", String(isPaused()));
  if (isStale) set(document, "title", `${isPaused() ? "paused" : "⚠ no news"} · usher`);
  else if (lastNews.pool) set(document, "title", `${liveTitle(lastNews.pool)} · usher`);
}

function draw() {
  drawLiveness();
  if (!lastNews.pool) return;
  noteSelection();
  drawSummary(lastNews.pool);
  drawGroups(lastNews.pool);
  drawPods();
  drawPicks();
}

function take(news) {
  [lastNews, failure] = [news, null];
  takeTiles(news.pool, news.at);
  takePods(news.pool, news.at);
}

/** The setting `paused` is the time of what is shown. A tab that was sent the address pauses at its own first news. */
async function pause() {
  if (String(still?.news.at) === settings.get("paused")) return;
  const stored = JSON.parse(sessionStorage.getItem("still"));
  if (String(stored?.news.at) === settings.get("paused")) return take((still = stored).news);
  if (!lastNews.pool) take({ at: Date.now(), pool: await load("debug/endpoints") });
  still = { news: lastNews, list: await wholeList() };
  if (isPaused()) remember({ paused: still.news.at });
  try {
    sessionStorage.setItem("still", JSON.stringify(still));
  } catch {
    // It is too large, so a reload will pause at newer figures.
  }
}

async function update() {
  try {
    if (isPaused()) {
      await pause();
      if (isPaused()) listFrom(still.list);
    } else {
      const [pool] = await Promise.all([load("debug/endpoints"), loadPicks()]);
      if (!isPaused()) take({ at: Date.now(), pool });
    }
  } catch (error) {
    failure = error;
  }
  draw();
}

/** This goes on in a hidden tab, whose title is still read. */
async function poll() {
  for (;;) {
    const period = new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
    if (!isPaused() || !still) await update().catch(reportError);
    await period;
  }
}

function relist(changes) {
  remember(changes);
  isListOutdated = true;
  update();
}

function follow() {
  const before = settings;
  readSettings();
  relist({});
  const section = inputs.find((id) => settings.has(id) && settings.get(id) !== before.get(id));
  if (section) byId(section).focus();
}

byId("pause").addEventListener("click", () => (remember({ paused: isPaused() ? "" : lastNews.at }), update()));
byId("pod-filter").addEventListener("input", ({ target }) => (remember({ "pod-filter": target.value.trim() }), draw()));
for (const id of ["pick-search", "pick-only"]) {
  byId(id).addEventListener("input", ({ target }) => relist({ [id]: target.value.trim(), "pick-limit": "" }));
}
byId("pick-more").addEventListener("click", () => relist({ "pick-limit": 5 * pickLimit() }));
document.addEventListener("settings", draw);
document.addEventListener("visibilitychange", drawLiveness);
addEventListener("hashchange", follow);
setInterval(drawLiveness, PERIOD_MS / 2);
readSettings();
poll();
