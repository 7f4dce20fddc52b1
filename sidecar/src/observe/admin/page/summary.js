// The top of the page: what is wrong, the tiles, and the models and tenants if there are several.

const findingList = new KeyedList(
  byId("findings"),
  (finding) => `${finding.code} ${finding.fix}`,
  () => {
    const [problem, fix] = [element("strong"), element("span")];
    const node = element("p", "", problem, fix);
    const draw = (finding) => {
      set(node, "className", `finding ${finding.severity}`);
      write(problem, finding.problem);
      write(fix, finding.fix);
    };
    return { node, draw };
  },
);

function tiles({ ready, total, queue, recent }) {
  const period = `last ${count(recent.seconds)} s`;
  const [reported, predicted] = [
    recent.reported_cached_tokens / recent.reported_prompt_tokens,
    recent.predicted_cached_tokens / recent.estimated_prompt_tokens,
  ];
  return [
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
      note: recent.errors ? `${count(recent.errors)} failed` : "",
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
    { title: "In flight", value: queue.in_flight, format: count, source: "this gateway, now" },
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

const figure = (title, source, text, style) => ({ title, source, className: "number", text, style });

const queueColumns = (queue) => [
  figure("In flight", "this gateway", (item) => count(queue(item).in_flight)),
  figure("Queued", "this gateway", (item) => count(queue(item).requests)),
  figure("Oldest", "in the queue", (item) => (queue(item).requests ? time(queue(item).longest_wait_ms) : UNKNOWN)),
];

const MODEL_COLUMNS = [
  { title: "Model", className: "name", text: (model) => model.name },
  figure("Ready pods", "now", (model) => count(model.ready_pods), (model) => (model.ready_pods ? "" : "bad")),
  ...queueColumns((model) => model.queue),
  { ...figure("Saturation", "engines, now", (model) => percent(model.queue.saturation)), className: "number extra" },
];

const LIMITS = { tokensPerMinute: "Tokens a minute", tokensPerDay: "Tokens today", requestsPerMinute: "Requests a minute", concurrent: "At once" };

function limitColumn([name, title]) {
  const text = ({ limits: { [name]: use } }) => (use ? `${count(use.used)} of ${count(use.limit)}` : UNKNOWN);
  const style = ({ limits: { [name]: use } }) => (use && use.used >= 0.9 * use.limit ? "warn" : "");
  return { ...figure(title, "all gateways", text, style), name };
}

const LIMIT_COLUMNS = Object.entries(LIMITS).map(limitColumn);
const TENANT_COLUMNS = [
  { title: "Tenant", source: "busiest, or near a limit", className: "name", text: (tenant) => tenant.name || "(none)" },
  ...queueColumns((tenant) => ({ ...tenant, requests: tenant.queued })),
];

function groupTable(id) {
  const create = (columns) => {
    const { node, draw } = tableRow("", columns);
    return { node: element("tbody", "", node), draw };
  };
  return new Table(byId(id).querySelector("table"), (item) => item.name, create);
}

const [modelTable, tenantTable] = [groupTable("models"), groupTable("tenants")];

function drawSummary(pool, now) {
  write(byId("gateway"), `on ${pool.gateway}`);
  findingList.draw(pool.findings);
  tileList.draw(tiles(pool).map((tile) => ({ ...tile, now })));

  const urgency = (model) => (model.ready_pods ? model.queue.requests : Number.MAX_SAFE_INTEGER);
  set(byId("models"), "hidden", pool.models.length < 2);
  modelTable.draw(MODEL_COLUMNS, pool.models.toSorted((a, b) => urgency(b) - urgency(a)));
  // Once shown it stays, or the page would jump with each request of a quiet tenant.
  if (pool.tenants.length) byId("tenants").hidden = false;
  const limits = LIMIT_COLUMNS.filter(({ name }) => pool.tenants.some((tenant) => name in tenant.limits));
  tenantTable.draw([...TENANT_COLUMNS, ...limits], pool.tenants, "No tenant has a request open.");
}
