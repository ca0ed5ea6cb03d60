"""What the commands of the chaos run and the soak have in common."""

import signal
import tempfile
import time
from pathlib import Path


def flag(name):
    return f"--{name.replace('_', '-')}"


def require_positive(parser, given, names):
    for name in names:
        if given[name] < 1:
            parser.error(f"{flag(name)} must be at least 1")


def begin(name):
    """Gives the run's directory, and a function that prints a line and keeps it there. SIGTERM then acts as Ctrl-C."""
    began = time.monotonic()
    directory = Path(tempfile.mkdtemp(prefix=f"asyncstreams-{name}-"))
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    def say(line):
        line = f"{time.strftime('%X')} {time.monotonic() - began:5.0f} s  {line}"
        print(line, flush=True)
        with open(directory / f"{name}.log", "a") as log:
            print(line, file=log)

    return directory, say
