"""Draws the throughput of four workloads as bars. The chart has its own dark card, so it suits any page."""

from html import escape

from benchmarks.results import Results
from benchmarks.tables import NOTHING, PRODUCTS, figure
from benchmarks.workloads import CONTENDERS, OURS

PANELS = (
    (("steady", "each record waits 10 ms"), ("tail", "10 ms, and 1% wait a second")),
    (("plain", "a plain function that does not wait"), ("count", "a counter in a store")),
)
WIDTH, MARGIN, GUTTER = 920, 28, 28
PANEL = (WIDTH - 2 * MARGIN - GUTTER) // 2
LABEL, VALUE, ROW, BAR, HEADING = 168, 62, 24, 15, 44
CARD, TEXT, MUTED, ACCENT, PEER = "#151b26", "#e8edf4", "#9aa7b8", "#3ddbb0", "#5d6d85"


def draw(results: Results) -> str:
    parts = [
        _text(MARGIN, 42, "Records a second, one worker, key order kept", size=19, weight=600),
        _text(MARGIN, 64, "Medians; longer is better. The floor is bare asyncio with no features.", fill=MUTED),
    ]
    top = 106
    for pair in PANELS:
        rates = [_rates(results, workload) for workload, _ in pair]
        for column, (workload, about) in enumerate(pair):
            parts += _panel(MARGIN + column * (PANEL + GUTTER), top, workload, about, rates[column])
        top += HEADING + ROW * max(1, *map(len, rates))
    height = top - HEADING + 38
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" role="img"'
            ' font-family="system-ui, -apple-system, Segoe UI, Helvetica, Arial, sans-serif">',
            "<title>Throughput of asyncstreams and its peers</title>",
            f'<rect x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" rx="12" fill="{CARD}" stroke="#344054"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _rates(results: Results, workload: str) -> list[tuple[float, str]]:
    medians = {contender: results.median("rate", workload, contender) for contender in PRODUCTS}
    failed = [(0.0, contender) for contender in PRODUCTS if results.failure(workload, contender)]
    return sorted(((rate, contender) for contender, rate in medians.items() if rate), reverse=True) + failed


def _panel(left: int, top: int, workload: str, about: str, rates: list[tuple[float, str]]) -> list[str]:
    parts = [
        _text(left, top, workload, size=15, weight=600),
        _text(left + PANEL, top, about, fill=MUTED, anchor="end"),
        f'<path d="M{left} {top + 9.5}h{PANEL}" stroke="#344054"/>',
    ]
    if not rates:
        parts.append(_text(left, top + 32, NOTHING, fill=MUTED))
    for place, (rate, contender) in enumerate(rates):
        y = top + 20 + place * ROW
        length = max(1.5, (PANEL - LABEL - VALUE) * rate / rates[0][0]) if rate else 0
        ink, weight = (ACCENT, 600) if contender == OURS else (TEXT, 400)
        paint = {OURS: f'fill="{ACCENT}"', "floor": f'fill="none" stroke="{MUTED}" stroke-dasharray="3 2"'}
        shape = f'x="{left + LABEL}" y="{y}" width="{length:.1f}" height="{BAR}" rx="2"'
        style = paint.get(contender, f'fill="{PEER}"')
        parts += [
            _text(left + LABEL - 10, y + 12, CONTENDERS[contender].label, fill=ink, weight=weight, anchor="end"),
            f"<rect {shape} {style}/>",
            _text(left + LABEL + length + 7, y + 12, figure(rate) if rate else "failed", fill=ink, weight=weight),
        ]
    return parts


def _text(
    x: float, y: float, words: str, *, size: float = 12.5, fill: str = TEXT, weight: int = 400, anchor: str = "start"
) -> str:
    style = f'font-size="{size}" font-weight="{weight}" fill="{fill}" text-anchor="{anchor}"'
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'
