// Keeps the page up to date, and says so when it is not.

const PERIOD_MS = 1000;
const STALE_MS = 3000;
const DEADLINE_MS = 10_000;

let lastNews = { at: Date.now(), pool: null };
let failure = null;
let isPaused = false;

async function load(path) {
  const reply = await fetch(path, { signal: AbortSignal.timeout(DEADLINE_MS) });
  if (!reply.ok) throw new Error(`it answered ${reply.status}`);
  return reply.json();
}

function liveTitle({ ready, total, findings: [worst] }) {
  return `${worst ? `⚠ ${worst.code.replaceAll("_", " ")} · ` : ""}${count(ready)}/${count(total)} ready`;
}

/** Old figures lose their colour, and the banner and the tab's title say why they are old. */
function drawLiveness() {
  const isStale = isPaused || failure !== null || Date.now() - lastNews.at > STALE_MS;
  const cause = isPaused ? "Paused." : `No news from the sidecar (${failure?.message ?? "it does not answer"}).`;
  write(byId("offline"), lastNews.pool ? `${cause} What is shown is from ${clock(lastNews.at)}.` : cause);
  set(byId("offline"), "hidden", !isStale);
  document.querySelector("main").classList.toggle("stale", isStale);
  if (isStale) set(document, "title", `${isPaused ? "paused" : "⚠ no news"} · usher`);
  else if (lastNews.pool) set(document, "title", `${liveTitle(lastNews.pool)} · usher`);
}

async function update() {
  let pool;
  try {
    [pool] = await Promise.all([load("debug/endpoints"), loadPicks(load)]);
  } catch (error) {
    failure = error;
    return drawLiveness();
  }
  if (isPaused) return;
  [lastNews, failure] = [{ at: Date.now(), pool }, null];
  noteSelection();
  drawSummary(pool, lastNews.at);
  takePods(pool, lastNews.at);
  drawPicks();
  drawLiveness();
}

/** This goes on in a hidden tab, whose title is still read. */
async function poll() {
  for (;;) {
    const period = new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
    if (!isPaused) await update().catch(reportError);
    await period;
  }
}

byId("pause").addEventListener("click", ({ target }) => {
  isPaused = !isPaused;
  Object.assign(target, { textContent: isPaused ? "Resume" : "Pause", ariaPressed: isPaused });
  drawLiveness();
});
// The next update reports a sidecar that is down.
bindPicks(() => loadPicks(load).then(drawPicks, () => {}));
document.addEventListener("visibilitychange", drawLiveness);
setInterval(drawLiveness, PERIOD_MS / 2);
poll();
