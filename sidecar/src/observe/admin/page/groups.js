// What the clients of each model and of each tenant get. A row opens to where its slowest requests' time went.

const onTime = (outcomes) => outcomes.on_time / outcomes.requests;
const lost = (outcomes) => outcomes.refused + outcomes.failed;
const onTimeStyle = (outcomes) => (lost(outcomes) ? "bad" : onTime(outcomes) < 0.9 ? "warn" : "");
/** It is 100% only if all were. */
const share = known((value) => `${Math.floor(100 * value)}%`);

const figure = (title, source, text, style) => ({ title, source, className: "number", text, style });
const extraFigure = (...column) => ({ ...figure(...column), className: "number extra" });
const outcomeColumn = (title, field, style) =>
  figure(title, "", ({ outcomes }) => count(outcomes[field]), ({ outcomes }) => (outcomes[field] ? style : "quiet"));

const commonColumns = (queue) => [
  figure("On time", "last minute", ({ outcomes }) => share(onTime(outcomes)), ({ outcomes }) => onTimeStyle(outcomes)),
  outcomeColumn("Late", "late", "warn"),
  outcomeColumn("Refused", "refused", "bad"),
  outcomeColumn("Failed", "failed", "bad"),
  extraFigure("In flight", "this gateway", (item) => count(queue(item).in_flight)),
  extraFigure("Queued", "this gateway", (item) => count(queue(item).requests)),
  extraFigure("Oldest", "in the queue", (item) => (queue(item).requests ? time(queue(item).longest_wait_ms) : UNKNOWN)),
];

const nameColumn = (title, kind, unnamed) => ({
  title,
  className: "name",
  cell: () => openerCell(kind, (item) => item.name, (item) => item.name || unnamed, "name"),
});

const MODEL_COLUMNS = [
  nameColumn("Model", "model", "(all)"),
  ...commonColumns((model) => model.queue),
  extraFigure("Ready pods", "now", (model) => count(model.ready_pods), (model) => (model.ready_pods ? "" : "bad")),
  extraFigure("Saturation", "engines, now", (model) => percent(model.queue.saturation)),
];

const LIMITS = { tokensPerMinute: "Tokens a minute", tokensPerDay: "Tokens today", requestsPerMinute: "Requests a minute", concurrent: "At once" };

function limitColumn([name, title]) {
  const text = ({ limits: { [name]: use } }) => (use ? `${count(use.used)} of ${count(use.limit)}` : UNKNOWN);
  const style = ({ limits: { [name]: use } }) => (use && use.used >= 0.9 * use.limit ? "warn" : "");
  return { ...extraFigure(title, "all gateways", text, style), name };
}

const LIMIT_COLUMNS = Object.entries(LIMITS).map(limitColumn);
const TENANT_COLUMNS = [
  nameColumn("Tenant", "tenant", "(none)"),
  ...commonColumns((tenant) => ({ ...tenant, requests: tenant.queued })),
  { ...outcomeColumn("Past a limit", "limited", "warn"), className: "number extra" },
];

function groupDetails() {
  const [headline, requests, times] = [element("span"), link("Show its requests"), timesView()];
  const draw = ({ name, outcomes: { slowest, advice } }) => {
    write(headline, slowest ? `The slowest tenth took ${time(totalMs(slowest))}.` : "No request was served in the last minute.");
    requests.draw({ "pick-search": name, "pick-only": "" });
    times.draw(slowest, advice);
  };
  return { node: element("tr", "details", wideCell(element("div", "", element("p", "", headline, requests.node), times.node))), draw };
}

const groupTable = (kind) =>
  new Table(byId(`${kind}s`).querySelector("table"), (item) => item.name, (columns, { name }) => openingRows(kind, name, columns, groupDetails));

const [modelTable, tenantTable] = [groupTable("model"), groupTable("tenant")];

function drawGroups({ models, tenants, ready, queue, outcomes }) {
  const urgency = (model) => (model.ready_pods ? model.outcomes.requests - model.outcomes.on_time + model.queue.requests : Number.MAX_SAFE_INTEGER);
  const all = { name: "", ready_pods: ready, queue, outcomes };
  modelTable.draw(MODEL_COLUMNS, models.length ? models.toSorted((a, b) => urgency(b) - urgency(a)) : [all]);
  // Once shown it stays, or the page would jump with each request of a quiet tenant.
  if (tenants.length) byId("tenants").hidden = false;
  const limits = LIMIT_COLUMNS.filter(({ name }) => tenants.some((tenant) => name in tenant.limits));
  tenantTable.draw([...TENANT_COLUMNS, ...limits], tenants, "No tenant has sent a request in the last minute.");
}
