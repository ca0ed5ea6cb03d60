// The lists of controls, workers, tenants, partitions and standbys. On a phone each row becomes a block.

const MOST_ROWS = 200;
const HIDDEN_KEY = /^<key (at|of) .*>$/;

// Each column is its heading, its class, and a function from a row to the contents of its cell.
function table(columns, rows) {
  const shown = columns.filter(Boolean);
  const cell = ([heading, kind, contents], row) =>
    make("td", { class: kind, "data-label": heading }, ...[contents(row)].flat());
  const line = (row) => make("tr", {}, ...shown.map((column) => cell(column, row)));
  const head = make("tr", {}, ...shown.map(([heading, kind]) => make("th", { class: kind }, heading)));
  return [
    rows.length && make("table", {}, make("thead", {}, head), make("tbody", {}, ...rows.slice(0, MOST_ROWS).map(line))),
    ...remainder(rows),
  ];
}

function remainder({ length }) {
  if (length <= MOST_ROWS) return [];
  return [make("p", { class: "quiet" }, `The list goes on for ${counted(length - MOST_ROWS, "more row")} in /group.`)];
}

function badge(verdict) {
  const [label, tone] = labelOf(verdict);
  return make("span", { class: `badge ${tone}` }, label);
}

function command(text) {
  return make("div", { class: "command" }, make("code", {}, text), make("button", { "data-copy": text }, "Copy"));
}

function keyText(key) {
  if (key === null) return make("em", {}, "no key");
  if (key === "") return make("em", {}, "the empty key");
  return HIDDEN_KEY.test(key) ? quiet("a record") : make("code", {}, key);
}

const partitionName = ({ topic, partition }) => [topic, quiet(`[${partition}]`)];
const byName = (a, b) => a.topic.localeCompare(b.topic) || a.partition - b.partition;
const workerLink = ({ id, name }) => make("a", { href: `#${encodeURIComponent(id)}` }, name);
const isCurrent = (member) => member.state === "working";
const held = (member) => (member.state === "missing" ? [] : (member.status?.partitions ?? []));

// Such as "orders[0–3, 7]".
function ranges(partitions) {
  const topics = new Map();
  for (const { topic, partition } of partitions) {
    const runs = topics.get(topic) ?? topics.set(topic, []).get(topic);
    if (runs.at(-1)?.[1] === partition - 1) runs.at(-1)[1] = partition;
    else runs.push([partition, partition]);
  }
  const run = ([first, last]) => (first === last ? `${first}` : `${first}–${last}`);
  return [...topics].map(([topic, runs]) => make("div", {}, topic, quiet(`[${runs.map(run).join(", ")}]`)));
}

// The verdict of `headlined` is at the top of the page already.
function drawWorkers({ members, notice }, headlined) {
  const figure = (read) => (member) => (isCurrent(member) ? read(member.status) : UNKNOWN);
  const verdict = (member) => [
    member.state === "unknown" ? make("span", { class: "badge unknown" }, "Unknown") : badge(member.verdict),
    member !== headlined && (member.verdict.kind !== "none" || !isCurrent(member)) && ` ${member.verdict.summary}`,
  ];
  const columns = [
    ["Worker", "name", workerLink],
    ["Verdict", "wide", verdict],
    ["Records/s", "number", figure((status) => perSecond(status.rate))],
    ["Backlog", "number", figure((status) => whole(status.backlog_known ? status.backlog : null))],
    ["Loop", "number", figure((status) => `${whole(100 * status.loop_load)}%`)],
    ["Partitions", "owned", (member) => (held(member).length ? ranges(held(member)) : quiet("none"))],
  ];
  const isGroup = members.length > 1 || notice;
  fillCard("workers", ...(isGroup ? table(columns, members) : []), notice && make("p", { class: "notice" }, notice));
}

function drawControls({ controls }) {
  const line = ({ summary, since, reason, undo }) =>
    make(
      "div",
      { class: "control" },
      make("b", {}, summary),
      quiet(` In force for ${duration(Math.max(1, Date.now() / 1000 - since))}${reason && `: ${reason}`}`),
      undo && command(undo),
    );
  fillCard("controls", ...controls.slice(0, MOST_ROWS).map(line), ...remainder(controls));
}

function drawTenants({ tenants = [], active_tenants: active, paused_tenants: paused }, members) {
  const state = ({ paused_by: step }) =>
    step && make("span", { class: "error" }, `Paused, after too many failures in ${step}`);
  const columns = [
    ["Tenant", "name", ({ name }) => (name ? make("code", {}, name) : make("em", {}, "the empty name"))],
    ["Running", "number", (tenant) => whole(tenant.running)],
    ["Waiting", "number", (tenant) => whole(tenant.waiting)],
    ["", "wide", state],
  ];
  const hasTenants = ({ status }) => status.active_tenants || status.paused_tenants;
  const unnamed = members.filter(isCurrent).filter((member) => !member.local && hasTenants(member)).length;
  const remark = `The tenants of ${counted(unnamed, "other worker")} are left out: only a worker's own page has them.`;
  const counts = listed([`${whole(active)} with records in hand`, paused && `${whole(paused)} paused`]);
  fill(byId("tenant-count"), members.length === 1 && counts); // A sum would count a tenant once for each worker.
  fillCard("tenants", ...table(columns, tenants), unnamed && make("p", { class: "quiet" }, remark));
}

function unfinished(record) {
  const place = record.offset === null ? " (a timer)" : ` at ${record.offset}`;
  const behind = record.behind ? `, ${whole(record.behind)} behind it` : "";
  const doing = record.step && `${ACTIVITIES[record.activity] ?? ACTIVITIES.other} ${record.step}${behind}`;
  return make(
    "div",
    { class: "record" },
    keyText(record.key),
    quiet(`${place} · `),
    duration(record.age),
    doing && quiet(` · ${doing}`),
    record.error && make("div", { class: "error" }, `${record.error} (attempt ${record.attempt})`),
    record.retry_after !== null && make("div", {}, quiet(`Asked to wait ${duration(record.retry_after)}`)),
  );
}

function oldestRecords({ oldest, stuck }) {
  const isNamed = stuck.some((record) => record.offset === oldest?.offset);
  return [!isNamed && oldest, ...stuck].filter(Boolean).map(unfinished);
}

// Those in trouble come first. The rest keep their order, unless there are too many to show.
function drawPartitions(members, showOwners) {
  const rows = members.flatMap((member) => held(member).map((each) => ({ ...each, member })));
  const trouble = (row) => (row.member.state === "silent" ? 2 : Math.sign(row.stuck.length));
  const byLag = (a, b) => (rows.length > MOST_ROWS ? b.lag - a.lag : 0);
  rows.sort((a, b) => trouble(b) - trouble(a) || byLag(a, b) || byName(a, b));
  const figure = (row, name) => whole(isCurrent(row.member) ? row[name] : null);
  const parked = (count) => count && make("div", { class: "quiet" }, `${whole(count)} parked`);
  const absent = ({ state }) =>
    state === "silent" ? make("span", { class: "error" }, "its worker is silent") : quiet("unknown");
  const columns = [
    ["Partition", "name", partitionName],
    showOwners && ["Worker", "owner", (row) => workerLink(row.member)],
    ["Backlog", "number", (row) => [figure(row, "backlog"), parked(row.parked)]],
    ["Lag", "number", (row) => figure(row, "lag")],
    ["Offsets in hand", "window", (row) => (isCurrent(row.member) ? offsetWindow(row) : absent(row.member))],
    ["Oldest unfinished, and stuck keys", "wide", (row) => (isCurrent(row.member) ? oldestRecords(row) : [])],
  ];
  fill(byId("partitions"), ...table(columns, rows), !rows.length && quiet("No partitions here."));
}

function drawStandbys(members, showOwners) {
  const copies = (member) => member.status.standbys.map((each) => ({ ...each, member }));
  const rows = members.filter(isCurrent).flatMap(copies);
  rows.sort((a, b) => a.caught_up - b.caught_up || byName(a, b));
  const state = (row) => (row.caught_up ? "Caught up" : "Catching up") + (row.incoming ? ", to take it over" : "");
  const columns = [
    ["Partition", "name", partitionName],
    showOwners && ["Worker", "owner", (row) => workerLink(row.member)],
    ["Lag", "number", (row) => whole(row.lag)],
    ["", "wide", state],
  ];
  fillCard("standbys", ...table(columns, rows));
}
