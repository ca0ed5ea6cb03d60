// Draws /group once a second: the whole group, or the one worker that the address names after its "#".

const STALE_AFTER = 6000;
const page = { group: null, answered: null, failed: false };

function drawVerdict(verdict, group) {
  const [label, tone] = labelOf(verdict);
  const { commands, remedy } = verdict;
  document.title = `${label} · ${group}`;
  document.querySelector("main").className = tone;
  fill(byId("kind"), label);
  const [headline, ...details] = verdict.summary.split("; ");
  fill(byId("summary"), make("b", {}, headline), ...details.map((detail) => `; ${detail}`));
  fill(byId("remedy"), commands.length ? remedy.split(commands[0])[0] : remedy);
  fill(byId("commands"), ...commands.map(command));
}

function drawFigures(status, isSum) {
  const figure = (label, value, unit, below) =>
    make("div", { class: "card" }, make("small", {}, label), make("b", {}, value, make("small", {}, unit)), below);
  const note = (text) => make("small", {}, text);
  const meter = (share) =>
    make("div", { class: share > 0.9 ? "meter full" : "meter" }, make("div", { style: `width:${100 * share}%` }));
  const offsets = (label, count, meaning) =>
    status.backlog_known
      ? figure(label, whole(count), "", note(meaning))
      : figure(label, "unknown", "", note(count ? `the known part is ${whole(count)}` : "the broker has not told"));
  const { running, concurrency, buffered, buffer_records: room, loop_load: load } = status;
  fill(
    byId("figures"),
    figure("Throughput", perSecond(status.rate), "/s", note(`${whole(status.finished)} finished`)),
    offsets("True backlog", status.backlog, "records still to do"),
    offsets("Committed lag", status.lag, "as Kafka's tools count it"),
    figure("Running calls", whole(running), `of ${whole(concurrency)}`, meter(running / concurrency)),
    figure("Buffer", whole(buffered), `of ${whole(room)}`, meter(buffered / room)),
    figure(isSum ? "Busiest event loop" : "Event loop", `${whole(100 * load)}%`, "busy", meter(load)),
  );
}

function drawScope(chosen, { total }) {
  const everyone = total.workers ? `${counted(total.workers, "worker")} in the group` : "not in its group yet";
  const age = chosen && !isCurrent(chosen) ? `, as of ${duration(chosen.age)} ago` : "";
  fill(byId("group"), total.group);
  fill(byId("scope"), ...(chosen ? [`${chosen.name}${age} · `, make("a", { href: "#" }, "show all")] : [everyone]));
}

function draw() {
  const { group } = page;
  const chosen = group.members.find(({ id, status }) => status && `#${encodeURIComponent(id)}` === location.hash);
  const members = chosen ? [chosen] : group.members;
  const status = chosen ? { ...chosen.status, verdict: chosen.verdict } : group.total;
  document.querySelector("main").hidden = false;
  drawScope(chosen, group);
  drawVerdict(chosen?.state === "unknown" ? { ...chosen.verdict, kind: "Unknown" } : status.verdict, status.group);
  drawControls(group.total);
  drawFigures(status, members.length > 1);
  drawWorkers(group, chosen ?? group.members[0]);
  drawTopology(status);
  drawChart("throughput", status.history, { "": 1 });
  drawChart("backlog", status.history, { lag: 3, "": 2 });
  drawTenants(status, members);
  drawPartitions(members, members.length > 1);
  drawStandbys(members, members.length > 1);
}

// The page holds still while text is selected, so that a key or an offset can be copied.
const isSelecting = () => !getSelection().isCollapsed;

function drawFreshness() {
  const silence = Date.now() - page.answered;
  const isLost = page.failed || (page.answered !== null && silence > STALE_AFTER);
  let notice = isSelecting() ? "The page holds still while text is selected." : "";
  if (isLost) {
    const since = `for ${duration(Math.max(1, silence / 1000))}. Everything below is from before then`;
    notice = `Out of date: the worker that serves this page has not answered ${page.answered ? since : "yet"}.`;
    document.title = "Out of date";
  }
  document.body.className = isLost ? "lost" : "";
  byId("stale").hidden = !notice;
  fill(byId("stale"), notice);
  fill(byId("link"), isLost ? "no answer" : page.answered ? "live" : "connecting");
}

async function refresh() {
  try {
    const reply = await fetch("group", { signal: AbortSignal.timeout(10000) });
    page.group = await reply.json();
    if (!isSelecting()) draw();
    Object.assign(page, { answered: Date.now(), failed: false });
  } catch (error) {
    console.warn(error);
    page.failed = true;
  }
  drawFreshness();
  setTimeout(refresh, 1000);
}

// A browser has `navigator.clipboard` only for localhost and HTTPS.
async function copy(button) {
  getSelection().selectAllChildren(button.previousElementSibling);
  try {
    if (!document.execCommand("copy")) await navigator.clipboard.writeText(button.dataset.copy);
    getSelection().removeAllRanges();
    fill(button, "Copied");
  } catch {
    fill(button, "Selected");
  }
}

document.addEventListener("click", ({ target }) => {
  if (target.dataset.copy) copy(target);
  if (target.dataset.find) bringIntoView(target.dataset.find);
  if (target.id === "zoom") {
    graphView.overview = !graphView.overview;
    zoom();
    bringIntoView(graphView.blamed);
  }
});
for (const event of ["wheel", "touchmove", "pointerdown", "keydown"]) {
  byId("viewport").addEventListener(event, () => (graphView.focus = null), { passive: true });
}
for (const event of ["hashchange", "resize"]) addEventListener(event, () => page.group && draw());
setInterval(drawFreshness, 1000);
refresh();
