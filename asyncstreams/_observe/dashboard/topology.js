// The graph of steps. dagre places them, from left to right if that fits and otherwise downwards.

const SMALLEST_SCALE = 0.8;
const LEAST_HEIGHT = 68;
// `focus` is the step that is kept in view, until the reader scrolls.
const graphView = { shape: "", layout: null, heights: new Map(), scale: 1, overview: false, blamed: null, focus: null };

function stepName(step, group) {
  const name = step.name.replace(/^(source|sink):/, "");
  const isInternal = name !== step.name && name.endsWith(".repartition");
  if (!isInternal) return [name, step.kind];
  return [name.slice(group.length + 1, -".repartition".length), step.kind === "source" ? "read" : "repartition"];
}

function troublesOf(step) {
  return listed([
    step.open_breakers && "breaker open",
    step.failed && `${short(step.failed)} failed`,
    step.given_up && `${short(step.given_up)} given up`,
    step.late && `${short(step.late)} late`,
    step.missed && `${short(step.missed)} unmatched`,
  ]);
}

function stepCard(step, group, blamed) {
  const [name, kind] = stepName(step, group);
  const waiting = step.waiting + step.behind;
  const load = listed([step.running && `${short(step.running)} running`, waiting && `${short(waiting)} waiting`]);
  const pace = listed([step.counted && `${perSecond(step.rate)}/s`, step.latency && duration(step.latency)]);
  const troubles = troublesOf(step);
  const title = [
    step.name,
    step.counted && `${whole(step.done)} done`,
    `${counted(step.failed, "failed attempt")}, ${whole(step.given_up)} given up`,
    step.latency_p99 && `99% of calls within ${duration(step.latency_p99)}`,
    step.last_error && `Last error: ${step.last_error}`,
  ];
  const classes = ["step", /^(source|sink):/.test(step.name) && "topic", blamed && "blamed"];
  return make(
    "div",
    { class: listed(classes, " "), "data-step": step.name, title: listed(title, "\n") },
    make("b", {}, ...name.split(/(?<=[_.])/).flatMap((part) => [part, make("wbr", {})])),
    make("div", {}, make("span", {}, pace || UNKNOWN), make("small", {}, kind)),
    load && make("small", {}, load),
    troubles && make("small", { class: "error" }, troubles),
  );
}

function layOut(steps, width, rankdir) {
  const graph = new dagre.graphlib.Graph();
  graph.setGraph({ rankdir, nodesep: 14, edgesep: 10, ranksep: rankdir === "LR" ? 36 : 28, marginx: 4, marginy: 4 });
  const ids = new Map(steps.map((step, at) => [step.name, `step ${at}`]));
  for (const { name } of steps) graph.setNode(ids.get(name), { name, width, height: graphView.heights.get(name) });
  for (const { name, next } of steps) {
    for (const to of next) if (ids.has(to)) graph.setEdge(ids.get(name), ids.get(to), { from: name, to });
  }
  dagre.layout(graph);
  const places = new Map(graph.nodes().map((id) => [graph.node(id).name, graph.node(id)]));
  const edges = graph.edges().map((id) => graph.edge(id));
  return { places, edges, across: rankdir === "LR", width: graph.graph().width, height: graph.graph().height };
}

// It leaves by the middle of one side and ends at the middle of another. On the way it runs straight past each rank
// of steps, in the gap that dagre has kept for it, and bends only between ranks.
function edgePath({ from, to, points }, { places, across }) {
  const [along, aside, depth] = across ? ["x", "y", "width"] : ["y", "x", "height"];
  const spot = (forward, sideways) => (across ? `${forward} ${sideways}` : `${sideways} ${forward}`);
  const depthAt = (rank) => Math.max(0, ...[...places.values()].filter((p) => p[along] === rank).map((p) => p[depth]));
  const [start, end] = [places.get(from), places.get(to)];
  const stops = [start, ...points.slice(1, -1).filter((point) => depthAt(point[along])), end];
  let path = `M${spot(start[along] + start[depth] / 2, start[aside])}`;
  stops.slice(1).forEach((stop, at) => {
    const leaves = stops[at][along] + depthAt(stops[at][along]) / 2;
    const arrives = stop[along] - depthAt(stop[along]) / 2 - (stop === end ? 6 : 0);
    const middle = (leaves + arrives) / 2;
    path += `L${spot(leaves, stops[at][aside])}`;
    path += `C${spot(middle, stops[at][aside])} ${spot(middle, stop[aside])} ${spot(arrives, stop[aside])}`;
  });
  const tip = end[along] - end[depth] / 2;
  const arrow = `M${spot(tip - 5, end[aside] - 4)}L${spot(tip, end[aside])}L${spot(tip - 5, end[aside] + 4)}`;
  return `${path}L${spot(tip, end[aside])}${arrow}`;
}

// A step keeps the most room that it has needed, so that the graph does not jump as lines come and go.
function arrange(steps, cards, room) {
  const { heights } = graphView;
  for (const { dataset, offsetHeight } of cards) {
    heights.set(dataset.step, Math.max(offsetHeight, heights.get(dataset.step) ?? LEAST_HEIGHT));
  }
  const shape = JSON.stringify([room, steps.map(({ name, next }) => [name, next, heights.get(name)])]);
  if (shape === graphView.shape) return;
  const width = cards[0].offsetWidth;
  const across = layOut(steps, width, "LR");
  const layout = across.width * SMALLEST_SCALE <= room ? across : layOut(steps, width, "TB");
  for (const edge of layout.edges) edge.path = edgePath(edge, layout);
  Object.assign(graphView, { shape, layout });
}

function zoom() {
  const { layout, overview } = graphView;
  const viewport = byId("viewport");
  const tallest = parseFloat(getComputedStyle(viewport).maxHeight);
  const fitting = Math.min(1, viewport.clientWidth / layout.width);
  const usual = Math.max(SMALLEST_SCALE, fitting);
  const scale = (graphView.scale = overview ? fitting : usual);
  viewport.classList.toggle("whole", overview);
  byId("topology").style.transform = `scale(${scale})`;
  byId("extent").style.cssText = `width:${Math.floor(layout.width * scale)}px;height:${layout.height * scale}px`;
  byId("zoom").hidden = !overview && usual === fitting && layout.height * scale <= tallest;
  fill(byId("zoom"), overview ? "Show less" : "Show all");
}

function bringIntoView(name) {
  graphView.focus = name;
  const place = graphView.layout.places.get(name);
  const viewport = byId("viewport");
  if (!place) return;
  viewport.scrollLeft = place.x * graphView.scale - viewport.clientWidth / 2;
  viewport.scrollTop = place.y * graphView.scale - viewport.clientHeight / 2;
}

function drawTopology({ steps, verdict, group }) {
  if (!steps.length) return;
  const board = byId("topology");
  const draw = () => {
    const { layout } = graphView;
    const rates = new Map(steps.map((step) => [step.name, step.rate || !step.counted]));
    const paths = (layout?.edges ?? []).map(({ from, to, path }) =>
      make("path", { d: path, class: rates.get(from) ? "" : "idle", "data-from": from, "data-to": to }),
    );
    const cards = steps.map((step) => stepCard(step, group, step.name === verdict.step));
    for (const card of cards) {
      const place = layout?.places.get(card.dataset.step);
      if (place) card.style.cssText = `left:${place.x}px;top:${place.y}px;min-height:${place.height}px`;
    }
    fill(board, make("svg", { "aria-hidden": true }, ...paths), ...cards);
  };
  const before = graphView.layout;
  draw();
  arrange(steps, [...board.querySelectorAll(".step")], byId("viewport").offsetWidth);
  if (graphView.layout !== before) draw();
  zoom();
  if (!before) graphView.focus = steps[0].name;
  if (verdict.step && verdict.step !== graphView.blamed) graphView.focus = graphView.blamed = verdict.step;
  bringIntoView(graphView.focus);
  const isTroubled = (step) => step.name === verdict.step || step.failure_rate || step.given_up || step.open_breakers;
  const troubled = byId("zoom").hidden ? [] : steps.filter(isTroubled);
  const button = (step) => make("button", { "data-find": step.name }, listed([step.name, troublesOf(step)], ": "));
  fill(byId("troubled"), ...troubled.map(button));
}
