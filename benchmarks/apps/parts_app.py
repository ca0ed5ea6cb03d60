"""Each record is a number of parts. The output says whether their results were in order, and the seconds they took."""

import asyncio
import os
import time
from typing import NamedTuple

from asyncstreams import Topology

SECONDS = float(os.environ["BENCH_SECONDS"])


class Document(NamedTuple):
    parts: int
    began: float


def begin(parts: int) -> Document:
    return Document(parts, time.perf_counter())


def split(document: Document) -> range:
    return range(document.parts)


async def call(part: int) -> int:
    await asyncio.sleep(SECONDS)
    return part


def end(pair: tuple[Document, list[int]]) -> tuple[bool, float]:
    document, results = pair
    seconds = time.perf_counter() - document.began
    return results == list(split(document)), seconds


topology = Topology("parts", concurrency=1000)
source = topology.source(os.environ["BENCH_SOURCE"], value=int)
source.map(begin).gather(split, call).map(end).sink(os.environ["BENCH_SINK"])
