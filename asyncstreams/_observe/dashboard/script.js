// Draws /status once a second. Whatever the status holds goes into the page as text nodes, never as markup.
"use strict";

const VERDICTS = {
  blocked_loop: ["Blocked loop", "trouble"],
  broker: ["Broker", "trouble"],
  breaker: ["Open breaker", "trouble"],
  failing_step: ["Failing step", "trouble"],
  giving_up: ["Giving up records", "trouble"],
  late: ["Late records", "trouble"],
  stuck_key: ["Stuck key", "trouble"],
  stopping: ["Stopping", "passing"],
  starting: ["Starting", "passing"],
  rebalance: ["Rebalance", "passing"],
  restore: ["Restore", "passing"],
  cpu: ["CPU", "limit"],
  hot_key: ["Hot key", "limit"],
  rate_limit: ["Rate limit", "limit"],
  concurrency: ["Concurrency", "limit"],
  slow_step: ["Slow step", "limit"],
  buffer: ["Full buffer", "limit"],
  partitions: ["Too few partitions", "limit"],
  standby: ["Standing by", "passing"],
  none: ["All clear", "good"],
};
const ACTIVITIES = {
  running: "running in",
  retry: "retrying in",
  key: "behind its key before",
  slot: "waiting for a slot at",
  step_limit: "waiting for a turn at",
  rate_limit: "rate-limited at",
  breaker: "held by the breaker of",
  batch: "in a batch of",
  other: "waiting at",
};
const MOST_PARTITIONS = 200;
const SVG_TAGS = new Set(["svg", "path", "line", "text", "rect", "polyline", "polygon"]);

function make(tag, attributes, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter(Boolean));
  return element;
}

const byId = (id) => document.getElementById(id);
const whole = (number) => (number === null ? "–" : Math.round(number).toLocaleString("en"));
const short = (number) => number.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
const perSecond = (rate) => (rate > 0 && rate < 10 ? rate.toFixed(1) : whole(rate));

function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

function duration(seconds) {
  if (seconds < 0.9995) return `${(seconds * 1000).toFixed(seconds < 0.00995 ? 1 : 0)} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 9.95 ? 1 : 0)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

function drawVerdict({ verdict, group, workers }) {
  const [label, tone] = VERDICTS[verdict.kind] ?? [verdict.kind, "passing"];
  document.title = `${label} · ${group}`;
  document.querySelector("main").className = tone;
  setText("group", group);
  setText("workers", `${workers} worker${workers === 1 ? "" : "s"} in the group`);
  setText("kind", label);
  setText("summary", verdict.summary);
  setText("remedy", verdict.remedy);
}

function drawFigures(status) {
  const figure = (label, value, unit, below) =>
    make("div", { class: "card" }, make("small", {}, label), make("b", {}, value, make("small", {}, unit)), below);
  const note = (text) => make("small", {}, text);
  const meter = (share) =>
    make("div", { class: share > 0.9 ? "meter full" : "meter" }, make("div", { style: `width:${100 * share}%` }));
  const { running, concurrency, buffered, buffer_records: room } = status;
  byId("figures").replaceChildren(
    figure("Throughput", perSecond(status.rate), "/s", note(`${whole(status.finished)} finished`)),
    figure("True backlog", whole(status.backlog), "", note("records still to do")),
    figure("Committed lag", whole(status.lag), "", note("as Kafka's tools count it")),
    figure("Running calls", whole(running), `of ${whole(concurrency)}`, meter(running / concurrency)),
    figure("Buffer", whole(buffered), `of ${whole(room)}`, meter(buffered / room)),
    figure("Event loop", `${whole(100 * status.loop_load)}%`, "busy", meter(status.loop_load)),
  );
}

// A step's column is its longest path from a source. Its row is its parent's, or the first free one below that.
function layOut(steps) {
  const places = new Map(steps.map((step) => [step.name, { step, column: 0, row: null }]));
  const children = (place) => place.step.next.map((name) => places.get(name)).filter(Boolean);
  const push = (place, path) => {
    for (const child of children(place)) {
      if (child.column > place.column || path.includes(child)) continue;
      child.column = place.column + 1;
      push(child, [...path, child]);
    }
  };
  for (const place of places.values()) push(place, [place]);
  const firstFree = [];
  const put = (place, row) => {
    place.row = Math.max(row, firstFree[place.column] ?? 0);
    firstFree[place.column] = place.row + 1;
    for (const child of children(place)) {
      for (let column = place.column + 1; column < child.column; column++) {
        firstFree[column] = Math.max(firstFree[column] ?? 0, place.row + 1); // The edge passes through here.
      }
      if (child.row === null) put(child, place.row);
    }
  };
  for (const place of [...places.values()].sort((a, b) => a.column - b.column)) if (place.row === null) put(place, 0);
  return { places: [...places.values()], children, columns: firstFree.length, rows: Math.max(...firstFree) };
}

function stepCard(step, group, blamed, style) {
  const isTopic = /^(source|sink):/.test(step.name);
  const isInternal = isTopic && step.name.endsWith(".repartition");
  let name = step.name.replace(/^(source|sink):/, "");
  if (isInternal) name = name.slice(group.length + 1, -".repartition".length);
  const row = (...cells) => make("div", {}, ...cells);
  const load = [step.running && `${short(step.running)} running`, step.waiting && `${short(step.waiting)} waiting`];
  const troubles = [
    step.open_breakers && "breaker open",
    step.failed && `${short(step.failed)} failed`,
    step.given_up && `${short(step.given_up)} given up`,
    step.late && `${short(step.late)} late`,
    step.missed && `${short(step.missed)} unmatched`,
  ];
  const title = [
    step.name,
    `${whole(step.done)} done, ${whole(step.failed)} failed attempts, ${whole(step.given_up)} given up`,
    step.latency_p99 && `99% of calls within ${duration(step.latency_p99)}`,
    step.last_error && `Last error: ${step.last_error}`,
  ];
  const listed = (parts, glue = " · ") => parts.filter(Boolean).join(glue);
  const kind = isInternal ? (step.kind === "source" ? "read" : "repartition") : step.kind;
  return make(
    "div",
    { class: listed(["step", isTopic && "topic", blamed && "blamed"], " "), style, title: listed(title, "\n") },
    row(make("b", {}, name), make("small", {}, kind)),
    row(make("span", {}, `${perSecond(step.rate)}/s`), step.latency && make("span", {}, duration(step.latency))),
    listed(load) && row(make("small", {}, listed(load))),
    listed(troubles) && row(make("small", { class: "error" }, listed(troubles))),
  );
}

function drawTopology({ steps, verdict, group }) {
  const board = byId("topology");
  const { places, children, columns, rows } = layOut(steps);
  const [gap, height, space] = [columns > 6 ? 24 : 40, 82, 4];
  const width = Math.max(156, Math.min(210, (board.parentElement.clientWidth - 4 + gap) / columns - gap));
  const left = (place) => 2 + place.column * (width + gap);
  const top = (place) => 2 + place.row * (height + space);
  const edges = places.flatMap((from) =>
    children(from).map((to) => {
      const [x1, y1, x2, y2] = [left(from) + width, top(from) + height / 2, left(to), top(to) + height / 2];
      const middle = x2 - gap / 2 - 3;
      const d = `M${x1} ${y1}H${x2 - gap}C${middle} ${y1} ${middle} ${y2} ${x2 - 6} ${y2}H${x2}m-5 -4l5 4l-5 4`;
      return make("path", { d, class: from.step.rate ? "" : "idle" });
    }),
  );
  const cards = places.map((place) => {
    const style = `left:${left(place)}px;top:${top(place) + height / 2}px;width:${width}px`;
    return stepCard(place.step, group, place.step.name === verdict.step, style);
  });
  board.style.cssText = `width:${columns * (width + gap) - gap + 4}px;height:${rows * (height + space) - space + 4}px`;
  board.replaceChildren(make("svg", { "aria-hidden": true }, ...edges), ...cards);
}

function roundedUp(number) {
  const unit = 10 ** Math.floor(Math.log10(number));
  return unit * [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((factor) => factor * unit >= number);
}

// `series` maps a line's class to its place in each point of the history. The one without a class is filled.
function drawChart(id, history, series) {
  const [left, right, top, bottom] = [42, byId(id).clientWidth - 2, 8, 108];
  const end = history.at(-1)?.[0] ?? 0;
  const span = Math.max(30, end - (history[0]?.[0] ?? end));
  const most = roundedUp(Math.max(2, ...Object.values(series).flatMap((at) => history.map((point) => point[at]))));
  const x = (time) => right - ((end - time) / span) * (right - left);
  const y = (value) => bottom - (value / most) * (bottom - top);
  const label = (x, y, anchor, text) => make("text", { x, y, "text-anchor": anchor }, text);
  const marks = [0, most / 2, most].flatMap((value) => [
    make("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
    label(left - 7, y(value) + 4, "end", short(value)),
  ]);
  marks.push(label(left, bottom + 17, "start", `${duration(span)} ago`), label(right, bottom + 17, "end", "now"));
  for (const [name, at] of history.length ? Object.entries(series) : []) {
    const points = history.map((point) => `${x(point[0])},${y(point[at])}`).join(" ");
    if (!name) marks.push(make("polygon", { points: `${x(history[0][0])},${bottom} ${points} ${right},${bottom}` }));
    marks.push(make("polyline", { points, class: name }));
  }
  byId(id).replaceChildren(make("svg", { role: "img", "aria-label": `${id} over time` }, ...marks));
}

// Each range is a column, stacked by share. One unfinished record among a million must still be seen.
function offsetWindow({ window: cells, position, running, waiting, state, restored }) {
  if (state === "restoring") return make("span", { class: "quiet" }, `restoring, ${whole(100 * restored)}%`);
  if (!cells.length) return make("span", { class: "quiet" }, state === "active" ? "nothing in hand" : state);
  const bars = cells.flatMap(([done, runs, waits], x) => {
    const share = (count) => count && Math.max(0.3, count / (done + runs + waits));
    const scale = Math.max(1, share(runs) + share(waits));
    const [lower, upper] = [share(runs) / scale, share(waits) / scale];
    return [
      runs && make("rect", { class: "running", x, y: 1 - lower, width: 1, height: lower }),
      waits && make("rect", { class: "waiting", x, y: 1 - lower - upper, width: 1, height: upper }),
    ];
  });
  const span = cells.flat().reduce((sum, count) => sum + count);
  const title = `Offsets ${position - span} to ${position - 1}: ${whole(running)} running, ${whole(waiting)} waiting`;
  const look = { class: "finished", preserveAspectRatio: "none", "shape-rendering": "crispEdges" };
  return make("div", { title }, make("svg", { ...look, viewBox: `0 0 ${cells.length} 1`, "aria-label": title }, ...bars));
}

function oldestRecord(record) {
  if (!record) return [];
  const behind = record.behind ? `, ${whole(record.behind)} behind it` : "";
  return [
    record.key === null ? "null key" : make("code", {}, record.key),
    make("span", { class: "quiet" }, ` at ${record.offset} · `),
    duration(record.age),
    record.step && make("span", { class: "quiet" }, ` · ${ACTIVITIES[record.activity]} ${record.step}${behind}`),
    record.error && make("div", { class: "error" }, `${record.error} (attempt ${record.attempt})`),
  ];
}

function drawPartitions({ partitions }) {
  const parked = (count) => count && make("div", { class: "quiet" }, `${whole(count)} parked`);
  const worst = new Set([...partitions].sort((a, b) => b.lag - a.lag).slice(0, MOST_PARTITIONS));
  const rows = partitions
    .filter((each) => worst.has(each))
    .map((each) =>
      make(
        "tr",
        {},
        make("td", {}, each.topic, make("span", { class: "quiet" }, `[${each.partition}]`)),
        make("td", { class: "number" }, whole(each.backlog), parked(each.parked)),
        make("td", { class: "number" }, whole(each.lag)),
        make("td", { class: "window" }, offsetWindow(each)),
        make("td", {}, ...oldestRecord(each.oldest)),
      ),
    );
  const hidden = partitions.length - rows.length;
  const remark = hidden ? `${whole(hidden)} more with less lag are in /status.` : !rows.length && "No partitions here.";
  if (remark) rows.push(make("tr", {}, make("td", { colspan: 5, class: "quiet" }, remark)));
  byId("partitions").replaceChildren(...rows);
}

function draw(status) {
  document.querySelector("main").hidden = false;
  drawVerdict(status);
  drawFigures(status);
  drawTopology(status);
  drawChart("throughput", status.history, { "": 1 });
  drawChart("backlog", status.history, { lag: 3, "": 2 });
  drawPartitions(status);
}

// It holds still while text is selected, so that a key or an offset can be copied.
async function refresh() {
  try {
    const reply = await fetch("status", { signal: AbortSignal.timeout(8000) });
    const status = await reply.json();
    const selecting = !getSelection().isCollapsed;
    if (!selecting) draw(status);
    document.body.className = "";
    setText("link", selecting ? "paused while text is selected" : "live");
  } catch (error) {
    console.warn(error);
    document.body.className = "lost";
    setText("link", "no answer, so this is out of date");
  }
  setTimeout(refresh, 1000);
}

refresh();
