"""Samples a running worker with py-spy, and prints where its time goes."""

import signal
import subprocess
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.errors import Failure

SHOWN = 30


@contextmanager
def profiling(environment: Path, pid: int, stacks: Path) -> Iterator[None]:
    stacks.parent.mkdir(parents=True, exist_ok=True)
    stacks.unlink(missing_ok=True)
    options = ["--pid", str(pid), "--rate", "500", "--format", "raw", "--output", str(stacks), "--nonblocking"]
    command = [str(environment / "bin" / "py-spy"), "record", *options]
    spy = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        yield
    finally:
        spy.send_signal(signal.SIGINT)
        said = spy.communicate()[0]
    if not stacks.exists():
        raise Failure("py-spy could not sample the worker; it may need root", said)
    _summarise(stacks)


def _summarise(stacks: Path) -> None:
    lines: Counter[str] = Counter()
    functions: Counter[str] = Counter()
    for row in stacks.read_text().splitlines():
        stack, _, samples = row.rpartition(" ")
        line = stack.rpartition(";")[2] or "(no Python frame:0)"
        lines[line] += int(samples)
        functions[line.rpartition(":")[0] + ")"] += int(samples)
    for title, counts in (("function", functions), ("line", lines)):
        print(f"\n  Own time by {title}, of {counts.total()} samples")
        for place, share in counts.most_common(SHOWN):
            print(f"  {share / counts.total():6.1%}  {place}")
    print(f"\n  The folded stacks are in {stacks}")
