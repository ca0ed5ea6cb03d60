"""The results as Markdown, which reads well enough in a terminal too."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.calls.catalog import CALL_ROWS, CALL_TARGETS
from benchmarks.events.catalog import EVENT_TARGETS, PEERS
from benchmarks.results import Results
from benchmarks.targets import COMPARISONS, TARGETS, Target
from benchmarks.workloads import CONTENDERS, FRAMEWORKS, HEADLINE, OURS, RELEASE, WORKLOADS

PRODUCTS = (OURS, "floor", "confluent", *FRAMEWORKS)
UNITS = {"rate": "/s", "p99_ms": " ms p99", "repeated": " repeats", "restore_s": " s"}
EVENT_UNITS = {
    "pause_s": " s pause",
    "steady_s": " s steady wait",
    "took_s": " s in all",
    "internal": " internal records for each input",
    "internal_idle": " a second when idle",
}
NOTHING = "Nothing has been measured yet."
_BESIDE_KAFKA_STREAMS = {
    "Our CPU per record, µs": ("cpu_us", OURS),
    "Its CPU per record, µs": ("cpu_us", "kafka-streams"),
    "Our memory, MB": ("memory_mb", OURS),
    "Its memory, MB": ("memory_mb", "kafka-streams"),
}


def figure(value: float) -> str:
    """Three significant digits, which is more than a run can be trusted for."""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def main_metric(workload: str) -> str:
    return {"live": "p99_ms", "crash": "repeated", "restore": "restore_s"}.get(WORKLOADS[workload].trial, "rate")


def describe_run(run: dict[str, float]) -> str:
    units = UNITS | EVENT_UNITS | {"cpu_us": " µs CPU", "memory_mb": " MB", "verified": " verified"}
    return ", ".join(figure(run[metric]) + unit for metric, unit in units.items() if metric in run)


def headline(results: Results) -> str:
    titles = {"live": "live p99, ms", "crash": "crash repeats"}
    rows = [
        [CONTENDERS[contender].label, *(_cell(results, workload, contender) for workload in HEADLINE)]
        for contender in PRODUCTS
    ]
    return _table(["", *(titles.get(name, name) for name in HEADLINE)], [row for row in rows if any(row[1:])], text=1)


def costs(results: Results) -> str:
    """What options and growth cost: the ratios that have no peer in them."""
    ours = [
        target
        for target in TARGETS + COMPARISONS
        if target.unit == "x" and all(CONTENDERS[contender].is_asyncstreams for _, contender in target.compared)
    ]
    return _measures(ours, results)


def beside_kafka_streams(results: Results) -> str:
    rows = [
        [workload, *(_median(results, metric, workload, who) for metric, who in _BESIDE_KAFKA_STREAMS.values())]
        for workload in ("plain", "count", "window", "table-join", "regrouping", "foreign-join")
    ]
    return _table(["Workload", *_BESIDE_KAFKA_STREAMS], [row for row in rows if any(row[1:])], text=1)


def _median(results: Results, metric: str, workload: str, contender: str) -> str:
    median = results.median(metric, workload, contender)
    return "" if median is None else figure(median)


def calls(results: Results) -> str:
    rows = [row for name, row in results.rows.items() if _is_of_calls(name)]
    return f"{_measures(CALL_TARGETS, results)}\n\n{_conditions(rows)}" if rows else NOTHING


def _is_of_calls(row: str) -> bool:
    return row.partition("/")[0] in CALL_ROWS


def _measures(targets: Iterable[Target], results: Results) -> str:
    rows = [[target.title, _measured(target, results)] for target in targets]
    return _table(["Measure", "Figure"], [row for row in rows if row[1]], text=1)


def _measured(target: Target, results: Results) -> str:
    if any(results.failure(*row) for row in target.rows):
        return "failed"
    value = target.measure(results)
    return "" if value is None else f"{figure(value)} {target.unit}".strip()


def verdicts(judged: Iterable[Target], results: Results) -> str:
    """For the terminal. The manual has the figures alone."""
    rows = [[target.title, _bound(target), _measured(target, results), target.verdict(results)] for target in judged]
    return _table(["Measure", "Target", "Measured", "Verdict"], rows, text=4) if rows else ""


def events(results: Results) -> str:
    entrants = [
        contender
        for contender in (OURS, RELEASE, *PEERS)
        if any(_event_cell(results, target, contender) for target in EVENT_TARGETS)
    ]
    rows = [[target.title, *(_event_cell(results, target, each) for each in entrants)] for target in EVENT_TARGETS]
    return _table(["Event", *(CONTENDERS[each].label for each in entrants)], rows, text=1)


def _event_cell(results: Results, target: Target, contender: str) -> str:
    event = target.rows[0][0]
    if results.failure(event, contender):
        return "failed"
    median = results.median(target.metric, event, contender)
    if median is None:
        return ""
    note = ", no standby" if results.median("standbys", event, contender) == 0 else ""
    return f"{figure(median)} {target.unit}".strip() + note


def peers_ahead(results: Results) -> str:
    lines = []
    for workload in (*HEADLINE, "restore"):
        metric = main_metric(workload)
        ours = results.median(metric, workload)
        for peer in ("confluent", *FRAMEWORKS):
            theirs = results.median(metric, workload, peer)
            if ours is not None and theirs is not None and (theirs > ours if metric == "rate" else theirs < ours):
                both = f"{figure(theirs)}{UNITS[metric]} against our {figure(ours)}"
                lines.append(f"- {workload}: {CONTENDERS[peer].label}, with {both}.")
    return "\n".join(lines) or ("No peer is ahead in the rows measured." if results.rows else NOTHING)


def details(results: Results) -> str:
    rows = []
    for workload, about in WORKLOADS.items():
        metric = main_metric(workload)
        for contender in about.contenders:
            start = [workload, CONTENDERS[contender].label]
            if failure := results.failure(workload, contender):
                rows.append([*start, f"**Failed:** {failure}", "", "", "", ""])
            elif values := results.values(metric, workload, contender):
                spread = f"{figure(min(values))} to {figure(max(values))}" if len(values) > 1 else ""
                costs = [results.median(cost, workload, contender) for cost in ("cpu_us", "memory_mb")]
                median = figure(statistics.median(values)) + UNITS[metric]
                rows.append([*start, median, spread, str(len(values)), *(figure(c) if c else "" for c in costs)])
    return _table(["Workload", "Contender", "Median", "Range", "Runs", "CPU per record, µs", "Peak MB"], rows, text=2)


def conditions(results: Results) -> str:
    return _conditions([row for name, row in results.rows.items() if not _is_of_calls(name)])


def _conditions(rows: Sequence[dict[str, Any]]) -> str:
    versions = {f"{name} {version}" for row in rows for name, version in row["versions"].items()}
    facts = {
        "Date": {row["date"] for row in rows},
        "Machine": {row["machine"] for row in rows},
        "Kafka": {row["kafka"] for row in rows},
        "Length of a run": {f"{row['seconds']:g} s" for row in rows if "seconds" in row},
        "Versions": versions,
    }
    return "\n".join(f"- {name}: {', '.join(sorted(found))}" for name, found in facts.items() if found) or NOTHING


def _cell(results: Results, workload: str, contender: str) -> str:
    if results.failure(workload, contender):
        return "failed"
    median = results.median(main_metric(workload), workload, contender)
    if median is None:
        return ""
    return f"**{figure(median)}**" if contender == OURS else figure(median)


def _bound(target: Target) -> str:
    if target.low is not None and target.high is not None:
        return f"{target.low:g} to {target.high:g} {target.unit}"
    if target.low is not None:
        return f"≥ {target.low:g} {target.unit}" + (f" (minimum {target.minimum:g})" if target.minimum else "")
    return "none" if target.high is None else f"≤ {target.high:g} {target.unit}".strip()


def _table(head: Sequence[str], rows: Sequence[Sequence[str]], text: int) -> str:
    """The first `text` columns align left, and the rest right."""
    if not rows:
        return NOTHING
    widths = [max(3, *map(len, column)) for column in zip(head, *rows, strict=True)]

    def line(cells: Iterable[str]) -> str:
        padded = (cell.ljust(widths[at]) if at < text else cell.rjust(widths[at]) for at, cell in enumerate(cells))
        return f"| {' | '.join(padded)} |"

    rule = ("-" * width if at < text else "-" * (width - 1) + ":" for at, width in enumerate(widths))
    return "\n".join(map(line, [head, rule, *rows]))
