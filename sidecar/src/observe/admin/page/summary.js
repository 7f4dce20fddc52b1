// The top of the page: what is wrong, and the tiles.

const findingList = new KeyedList(
  byId("findings"),
  (finding) => `${finding.code} ${finding.model} ${finding.code === "prompts_diverge" ? finding.fix : ""}`,
  () => {
    const [problem, fix] = [element("strong"), element("span")];
    const pods = link("Show the pods");
    const node = element("p", "", problem, fix, " ", pods.node);
    const draw = (finding) => {
      set(node, "className", `finding ${finding.severity}`);
      write(problem, finding.problem);
      write(fix, finding.fix);
      set(pods.node, "hidden", !Object.keys(finding.pods).length);
      pods.draw({ "pod-filter": finding.code });
    };
    return { node, draw };
  },
);

function tiles({ ready, total, queue, recent, outcomes }) {
  const period = `last ${count(recent.seconds)} s`;
  const [reported, predicted] = [
    recent.reported_cached_tokens / recent.reported_prompt_tokens,
    recent.predicted_cached_tokens / recent.estimated_prompt_tokens,
  ];
  return [
    {
      title: "On time",
      value: onTime(outcomes),
      format: share,
      source: "of requests, last minute",
      style: onTimeStyle(outcomes),
      top: 1,
    },
    {
      title: "Ready pods",
      value: ready,
      format: known(() => `${ready}/${total}`),
      source: "now",
      style: !ready ? "bad" : ready < total ? "warn" : "",
    },
    {
      title: "Requests a second",
      value: recent.requests / recent.seconds,
      format: tenths,
      source: `ended, ${period}`,
      note: lost(outcomes) ? `${count(lost(outcomes))} lost` : "",
      noteStyle: "bad",
    },
    { title: "Time to first token", value: recent.ttft_sum_ms / recent.ttft_count, format: time, source: `mean of streams, ${period}` },
    {
      title: "Cache hits",
      value: predicted,
      format: percent,
      source: `predicted, ${period}`,
      note: Number.isFinite(reported) ? `engines: ${percent(reported)}` : "",
      top: 1,
    },
    {
      title: "Queued",
      value: queue.requests,
      format: count,
      source: "in this gateway, now",
      note: queue.requests ? `oldest ${time(queue.longest_wait_ms)}` : "",
    },
  ];
}

const tileList = new KeyedList(
  byId("tiles"),
  (tile) => tile.title,
  ({ title }) => {
    const [figure, note, source, graph, series] = [element("strong"), element("span"), element("small"), chart(), []];
    const draw = (tile) => {
      write(figure, tile.format(tile.value), tile.style ?? "");
      write(note, tile.note ?? "", tile.noteStyle ?? "quiet");
      write(source, tile.source);
      extend(series, tile.now, tile.value);
      graph.draw(series, tile.top ?? 1.1 * peak(series));
    };
    return { node: element("div", "tile", element("div", "", title), element("div", "", figure, note), source, graph.node), draw };
  },
);

function drawSummary(pool) {
  write(byId("gateway"), `on ${pool.gateway}`);
  findingList.draw(pool.findings);
}

const takeTiles = (pool, now) => tileList.draw(tiles(pool).map((tile) => ({ ...tile, now })));
