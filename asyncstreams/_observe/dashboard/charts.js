// The history, and the offsets of a partition.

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
  fill(byId(id), make("svg", { role: "img", "aria-label": `${id} over time` }, ...marks));
}

// Each range is a column, stacked by share. One unfinished record among a million must still be seen.
function offsetWindow({ window: cells, position, running, waiting, state, restored }) {
  if (state === "restoring") return quiet(`restoring, ${whole(100 * restored)}%`);
  if (!cells.length) return quiet(state === "active" ? "nothing in hand" : state);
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
