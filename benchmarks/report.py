"""Rewrites the figures in docs/benchmarks.md, and the chart beside it."""

from pathlib import Path

from benchmarks import chart, tables
from benchmarks.errors import Failure
from benchmarks.results import Results

BLOCKS = {
    "headline": tables.headline,
    "conditions": tables.conditions,
    "peers-ahead": tables.peers_ahead,
    "kafka-streams": tables.beside_kafka_streams,
    "events": tables.events,
    "calls": tables.calls,
    "costs": tables.costs,
    "details": tables.details,
}


def write(results: Results, page: Path) -> None:
    text = page.read_text(encoding="utf-8")
    for name, render in BLOCKS.items():
        opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
        before, _, rest = text.partition(opening)
        _, found, after = rest.partition(closing)
        if not found:
            raise Failure(f"{page.name} has no place for a table", f"Put back {opening} and {closing}.")
        text = f"{before}{opening}\n\n{render(results)}\n\n{closing}{after}"
    page.write_text(text, encoding="utf-8")
    page.with_suffix(".svg").write_text(chart.draw(results), encoding="utf-8")
