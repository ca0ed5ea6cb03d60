"""`asyncstreams top`: the dashboard in a terminal."""

import argparse
import math
import re
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

import msgspec

from asyncstreams._api.errors import AsyncStreamsError, UsageError
from asyncstreams._cli.exits import CLEAN
from asyncstreams._cli.members import control_lines, member_lines, verdict_lines
from asyncstreams._cli.parser import Commands
from asyncstreams._observe.group import Group, Member
from asyncstreams._observe.status import PartitionStatus, Status, StepStatus, Unfinished
from asyncstreams._observe.text import columns, counted, duration, printable

_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l", "\x1b[?25h\x1b[?1049l"  # The alternate screen, without a cursor.
_HOME, _CLEAR_LINE, _CLEAR_REST = "\x1b[H", "\x1b[K", "\x1b[J"
_BARS = "▁▂▃▄▅▆▇█"
_WINDOW = 16
_MOST_TENANTS = 5


def add_command(subparsers: Commands) -> None:
    parser = subparsers.add_parser("top", help="watch a running app in the terminal")
    parser.add_argument("url", metavar="URL", help="where the app serves http: a URL, HOST:PORT or PORT")
    parser.add_argument("--once", action="store_true", help="print one view and exit, as when the output is piped")
    parser.set_defaults(handler=top)


def top(args: argparse.Namespace) -> int:
    url = _server_url(args.url)
    group = _fetch(url)
    if args.once or not sys.stdout.isatty():
        _write("\n".join(render(group.total, 120, group.members, group.notice)) + "\n")
        return CLEAN
    _write(_ENTER)
    try:
        with suppress(KeyboardInterrupt):
            _watch(url, group)
    finally:
        _write(_LEAVE)
    return CLEAN


def render(status: Status, width: int, members: Sequence[Member] = (), notice: str = "") -> list[str]:
    """Every line goes through `printable`, since the status comes from the network."""
    points = status.history[-max(1, width - 10) :]
    steps = [["STEP", "RATE/S", "RUNNING", "WAITING", "MEAN", "P99", "FAILED", "GIVEN UP"], *map(_step, status.steps)]
    worst_first = sorted(status.partitions, key=lambda each: -int((each.oldest.age if each.oldest else 0) // 5))
    heads = ["PARTITION", "BACKLOG", "LAG", "WINDOW", "OLDEST UNFINISHED"]
    partitions = [row for each in worst_first for row in _partition(each)]
    behind = f"backlog {status.backlog:,}  lag {status.lag:,}" if status.backlog_known else "backlog unknown"
    lines = [
        f"{status.group}  {counted(status.workers, 'worker')}  {status.rate:,.0f}/s  {behind}  "
        f"slots {status.running:,}/{status.concurrency:,}  loop {status.loop_load:.0%}",
        "",
        *verdict_lines(status.verdict, width),
        "",
        *([*member_lines(members, width), ""] if len(members) > 1 else []),
        *([notice, ""] if notice else []),
        *control_lines(status.controls),
        *_tenant_lines(status),
        f"rate     {_spark([point[1] for point in points])}",
        f"backlog  {_spark([point[2] for point in points])}",
        "",
        *columns(steps, "<>>>>>>>"),
        "",
        *columns([heads, *partitions], "<>><<"),
        "Window: · finished  █ running  ░ waiting",
    ]
    if status.standbys:
        lags = [each.lag for each in status.standbys]
        lag = "unknown" if None in lags else f"{sum(filter(None, lags)):,}"
        lines.insert(1, f"{counted(len(lags), 'standby')}  lag {lag}")
    return [printable(line) for line in lines]


def fitted(lines: Sequence[str], width: int, height: int) -> list[str]:
    """A command is left for the terminal to wrap, since a cut one could select another key."""
    shown = []
    for line in lines:
        text = line if line.startswith("  asyncstreams ") else line[: width - 1]
        height -= len(text) // width + 1
        if height < 0:
            break
        shown.append(text)
    return shown


def _server_url(given: str) -> str:
    url = f"127.0.0.1:{given.lstrip(':')}" if re.fullmatch(r":?\d+", given) else given
    url = url if "://" in url else f"http://{url}"
    with suppress(ValueError):
        place = urlsplit(url)
        if place.scheme in ("http", "https") and place.hostname and place.port != 0 and "@" not in place.netloc:
            return f"{place.scheme}://{place.netloc}{place.path.rstrip('/').removesuffix('/status')}"
    raise UsageError("top takes the address that the app's http setting gives, such as http://localhost:8080 or 8080.")


def _get(url: str) -> bytes:
    with build_opener(ProxyHandler({})).open(url, timeout=10) as reply:
        return bytes(reply.read(64 << 20))


def _get_group(url: str) -> Group:
    """The first release has only `/status`."""
    try:
        return msgspec.json.decode(_get(f"{url}/group"), type=Group)
    except HTTPError as error:
        if error.code != 404:
            raise
        error.close()
    return Group(total=msgspec.json.decode(_get(f"{url}/status"), type=Status), members=())


def _fetch(url: str) -> Group:
    try:
        return _get_group(url)
    except HTTPError as error:
        error.close()
        raise AsyncStreamsError(f"{url} answered {error.code}. Is an app of asyncstreams up there?") from None
    except OSError as error:
        why = getattr(error, "reason", error)
        raise AsyncStreamsError(f"Cannot reach {url}: {why}. Does the app run with --http?") from None
    except (HTTPException, ValueError, msgspec.DecodeError):
        raise AsyncStreamsError(f"{url} does not give the status of this release of asyncstreams.") from None


def _watch(url: str, group: Group) -> None:
    notice: list[str] = []
    while True:
        width, height = shutil.get_terminal_size()
        lines = fitted(notice + render(group.total, width - 1, group.members, group.notice), width, height)
        _write(_HOME + "\n".join(line + _CLEAR_LINE for line in lines) + _CLEAR_REST)
        time.sleep(1)
        try:
            group, notice = _fetch(url), []
        except AsyncStreamsError as error:
            notice = [printable(f"OUT OF DATE. {error}"), ""]


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "ascii"
    print(text.encode(encoding, errors="replace").decode(encoding), end="", flush=True)


def _spark(values: Sequence[float]) -> str:
    most = max(values, default=0) or 1
    return "".join(_BARS[max(0, round(value / most * (len(_BARS) - 1)))] for value in values)


def _tenant_lines(status: Status) -> list[str]:
    rows = [
        [each.name, f"{each.running:,}", f"{each.waiting:,}", f"paused by {each.paused_by}" if each.paused_by else ""]
        for each in status.tenants[:_MOST_TENANTS]
    ]
    return [*columns([["TENANT", "RUNNING", "WAITING", ""], *rows], "<>><"), ""] if rows else []


def _step(step: StepStatus) -> list[str]:
    times = ["" if seconds is None else duration(seconds) for seconds in (step.latency, step.latency_p99)]
    counts = [f"{count:,}" for count in (step.running, step.waiting + step.behind, step.failed, step.given_up)]
    return [step.name, f"{step.rate:,.0f}" if step.counted else "?", *counts[:2], *times, *counts[2:]]


def _record(record: Unfinished) -> str:
    key = "(no key)" if record.key is None else record.key or "(empty key)"
    place = "timer" if record.offset is None else f"@{record.offset}"
    return f"{key} {place} {duration(record.age)} {record.step or ''} {record.error or ''}"


def _partition(each: PartitionStatus) -> list[list[str]]:
    """A row for it, and one for each further key that is stuck."""
    about = "" if each.state == "active" else each.state + (f" {each.restored:.0%}" if each.restored else "")
    if each.oldest:
        about = _record(each.oldest)
    others = [["", "", "", "", _record(record)] for record in each.stuck if record != each.oldest]
    size = math.ceil(len(each.window) / _WINDOW) or 1
    ranges = (each.window[at : at + size] for at in range(0, len(each.window), size))
    window = "".join("█" if any(c[1] for c in cells) else "░" if any(c[2] for c in cells) else "·" for cells in ranges)
    numbers = ["?" if number is None else f"{number:,}" for number in (each.backlog, each.lag)]
    return [[f"{each.topic}[{each.partition}]", *numbers, window, about], *others]
