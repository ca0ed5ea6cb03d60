"""Samples a running worker, and prints where its time goes."""

import re
import shutil
import signal
import subprocess
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.cache import CACHE
from benchmarks.errors import Failure

SHOWN = 30
PY_SPY = "py-spy"  # The name of its environment too.
PROFILERS = {
    "python": "py-spy, which sees Python frames only",
    "native": "py-spy with compiled frames, which slows the worker",
    "perf": "Linux perf, which sees compiled code and the kernel but no Python frames",
}


@contextmanager
def profiling(profiler: str, pid: int, output: Path) -> Iterator[None]:
    output.parent.mkdir(parents=True, exist_ok=True)
    output.unlink(missing_ok=True)
    command = _command(profiler, pid, output)
    sampler = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        yield
    finally:
        sampler.send_signal(signal.SIGINT)
        said = sampler.communicate()[0]
    if not output.exists() or not output.stat().st_size:
        raise Failure("the profiler could not sample the worker; it may need root", said)
    if profiler == "perf":
        _summarise_perf(output)
    else:
        _summarise(output)


def _command(profiler: str, pid: int, output: Path) -> list[str]:
    common = ["record", "--pid", str(pid), "--output", str(output)]
    if profiler == "perf":
        if not shutil.which("perf"):
            raise Failure("perf is not installed", "Install it, or choose --profile native.")
        return ["perf", *common, "--freq", "4000", "--no-buildid", "--no-bpf-event"]
    mode = ["--native", "--rate", "100"] if profiler == "native" else ["--nonblocking", "--rate", "500"]
    return [str(CACHE / PY_SPY / "bin" / PY_SPY), *common, "--format", "raw", *mode]


def _summarise_perf(samples: Path) -> None:
    for title, columns, shown in (("library", "dso", 10), ("symbol", "dso,symbol", 2 * SHOWN)):
        command = ["perf", "report", "--input", str(samples), "--stdio", "--quiet", "--sort", columns]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
        print(f"\n  Own time by {title}")
        for line in lines[:shown]:
            print(line.rstrip())
    print(f"\n  The samples are in {samples}")


def _summarise(stacks: Path) -> None:
    lines: Counter[str] = Counter()
    functions: Counter[str] = Counter()
    for row in stacks.read_text().splitlines():
        stack, _, samples = row.rpartition(" ")
        line = stack.rpartition(";")[2] or "(no Python frame:0)"
        lines[line] += int(samples)
        functions[re.sub(r":\d+\)$", ")", line)] += int(samples)
    for title, counts in (("function", functions), ("line", lines)):
        print(f"\n  Own time by {title}, of {counts.total()} samples")
        for place, share in counts.most_common(SHOWN):
            print(f"  {share / counts.total():6.1%}  {place}")
    print(f"\n  The folded stacks are in {stacks}")
