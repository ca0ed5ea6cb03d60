"""The work that every Python contender does while workers come and go, configured by BENCH_ variables."""

import base64
import os
import random

import msgspec

BROKERS = os.environ["BENCH_BROKERS"]
GROUP = os.environ["BENCH_GROUP"]
SOURCE = os.environ["BENCH_SOURCE"]
SINK = os.environ["BENCH_SINK"]
JOB = os.environ["BENCH_JOB"]
WORKER = int(os.environ["BENCH_WORKER"])
SESSION_MS = int(os.environ["BENCH_SESSION_MS"])

_NOISE = base64.b64encode(random.Random(0).randbytes(3 << 20)).decode()


class Request(msgspec.Struct):
    """With a size, it asks for that many bytes to be stored. Without, it is a probe, to be counted and answered."""

    n: int
    size: int


class Answer(msgspec.Struct):
    n: int
    seen: int  # how many probes of its key the state had counted before it
    worker: int


def filler(request: Request) -> str:
    """Text that a store cannot compress to nothing."""
    start = request.n * request.size % (len(_NOISE) - request.size)
    return _NOISE[start : start + request.size]
