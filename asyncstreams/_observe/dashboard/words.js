// Words, numbers and elements. Whatever the status holds goes into the page as text nodes, never as markup.

const VERDICTS = {
  silent_worker: ["Silent worker", "trouble"],
  blocked_loop: ["Blocked loop", "trouble"],
  broker: ["Broker", "trouble"],
  paused: ["Paused", "limit"],
  breaker: ["Open breaker", "trouble"],
  paused_tenant: ["Paused tenant", "trouble"],
  failing_step: ["Failing step", "trouble"],
  giving_up: ["Giving up records", "trouble"],
  late: ["Late records", "trouble"],
  stuck_key: ["Stuck key", "trouble"],
  missing_worker: ["Missing worker", "trouble"],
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
  tenant_limit: "waiting for its tenant's turn at",
  tenant_pause: "held with its paused tenant at",
  breaker: "held by the breaker of",
  batch: "in a batch of",
  paused: "paused at",
  other: "waiting at",
};
const SVG_TAGS = new Set(["svg", "path", "line", "text", "rect", "polyline", "polygon"]);
const UNKNOWN = "–";

const byId = (id) => document.getElementById(id);
const whole = (number) => (number === null ? UNKNOWN : Math.round(number).toLocaleString("en"));
const short = (number) => number.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
const perSecond = (rate) => (rate > 0 && rate < 10 ? rate.toFixed(1) : whole(rate));
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const listed = (parts, glue = " · ") => parts.filter(Boolean).join(glue);
const quiet = (text) => make("span", { class: "quiet" }, text);
const labelOf = (verdict) => VERDICTS[verdict.kind] ?? [verdict.kind, "passing"];

function duration(seconds) {
  if (seconds < 0.9995) return `${(seconds * 1000).toFixed(seconds < 0.00995 ? 1 : 0)} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 9.95 ? 1 : 0)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

function make(tag, attributes, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter(Boolean));
  return element;
}

// Changes only what differs, so that a click, a tooltip or the keyboard's focus outlasts a refresh.
function fill(parent, ...children) {
  const wanted = children.filter(Boolean).map((child) => (typeof child === "string" ? new Text(child) : child));
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((next, at) => {
    const present = parent.childNodes[at];
    if (!present) parent.append(next);
    else if (present.isEqualNode(next)) return;
    else if (present.nodeName !== next.nodeName || next instanceof Text) present.replaceWith(next);
    else {
      for (const name of present.getAttributeNames()) if (!next.hasAttribute(name)) present.removeAttribute(name);
      for (const { name, value } of next.attributes) present.setAttribute(name, value);
      fill(present, ...next.childNodes);
    }
  });
}

// The card around it shows only if there is something in it.
function fillCard(id, ...children) {
  fill(byId(id), ...children);
  byId(id).parentElement.hidden = !byId(id).hasChildNodes();
}
