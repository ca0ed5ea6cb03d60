"""A thread that looks at what the event loop is doing, fifty times a second.

Timing every plain call would cost more than many of them take, and would miss an async handler that blocks between
two awaits. Sampling costs a record nothing, and can speak up while the loop is still held.

A step blocks the loop if one call holds it for long, or if it holds it for much of the time in calls of some
milliseconds each. Time for each finished call only makes a suspect, since thousands of calls may be under way. The
proof is to find the very same call again on a second look, so a suspect is sampled faster.

This thread only reads. Its clock is the real one, also under a `Harness`.
"""

import asyncio
import gc
import logging
import math
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from asyncstreams._calls.call import Call
from asyncstreams._calls.scope import SCOPE
from asyncstreams._core.job import Job, Operator
from asyncstreams._observe.status import Verdict
from asyncstreams._observe.text import duration, printable
from asyncstreams._worker.worker import Worker

log = logging.getLogger("asyncstreams")

_INTERVAL, _CLOSE_INTERVAL = 0.02, 0.002
_ASSESS_EVERY = 0.2
_WINDOW = 2.0
_LONG_CALL = 0.25
_LONG_FOR_OTHERS = 1.0
_SLOW_CALL = 0.003
_MUCH_OF_THE_WINDOW = 0.4
_REMEMBER = 5.0
_WARN_EVERY = 60.0
_LIBRARIES = (str(Path(__file__).parents[1]), str(Path(threading.__file__).parent))
_READING_FRAMES = threading.Lock()  # Each worker of a process has a sampler, and they share its collector.


class _Sample(NamedTuple):
    at: float
    weight: float
    operator: Operator
    calls: int  # How many it had ended.
    again: bool  # Whether the sample before found the same call.


class Sampler:
    """Made on the loop's thread. `alone` says that the loop runs on real time, and not inside a test's harness."""

    def __init__(self, worker: Worker, *, alone: bool) -> None:
        self.load = 0.0
        self.shares: dict[str, float] = {}  # Of the loop's time, by step.
        self._loop = worker.loop
        self._runners = worker.capacity.runners
        self._limits = worker.capacity.limits
        self._alone = alone
        self._loop_thread = threading.get_ident()
        self._cpu_time = _cpu_clock()
        self._scheduling = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
        self._samples: deque[_Sample] = deque()
        self._busy: deque[tuple[float, float]] = deque()
        self._weights: deque[tuple[float, float]] = deque()  # Of all samples, in a step or not.
        self._call: tuple[int, ...] = ()
        self._held = 0.0
        self._suspect: Operator | None = None
        self._place = ""
        self._asked: float | None = None
        self._blocked: tuple[float, Verdict] | None = None
        self._warned: dict[str | None, float] = {}
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="asyncstreams sampler", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._ended.set()
        self._thread.join()

    @property
    def silence(self) -> float:
        """For how long the loop has not come round."""
        asked = self._asked
        return 0 if asked is None else time.perf_counter() - asked

    @property
    def blocked(self) -> Verdict | None:
        found = self._blocked
        return found[1] if found and time.perf_counter() < found[0] + _REMEMBER else None

    def _run(self) -> None:
        last = assessed = time.perf_counter()
        used, collections = self._cpu_time(), _long_collections()
        self._assess(last)
        while not self._ended.wait(interval := _CLOSE_INTERVAL if self._suspect else _INTERVAL):
            now, before = time.perf_counter(), (used, collections)
            used, collections = self._cpu_time(), _long_collections()
            # A late sample stands for the whole delay only if the loop's own code kept the interpreter meanwhile.
            own = used - before[0] if collections == before[1] else 0
            self._sample(now, min(now - last, 2 * interval + own))
            last = now
            if now > assessed + _ASSESS_EVERY:
                self._assess(assessed := now)

    def _sample(self, now: float, weight: float) -> None:
        self._weights.append((now, weight))
        task = asyncio.current_task(self._loop)
        job = self._job_of(task) if task else None
        operator = job.operator if job else None
        call = (id(job), id(job.record), id(job.item), id(operator)) if job and operator else (id(task),)
        again, self._call = call == self._call, call
        self._held = self._held + weight if again else weight
        if operator:
            self._samples.append(_Sample(now, weight, operator, operator.done + operator.failed, again))
            if operator is self._suspect and again:
                self._place = self._where()
            if self._held >= _LONG_CALL and isinstance(operator, Call):
                self._blame(now, operator.name, f"has held it for {duration(self._held)} in one call", self._where())
        elif task and self._alone and min(self._held, self.silence) >= _LONG_FOR_OTHERS:
            self._blame(now, None, f"has held it for {duration(self._held)}", self._where())

    def _job_of(self, task: asyncio.Task[Any]) -> Job | None:
        if caller := self._runners.callers.get(task):
            attempt = caller.attempt
            return attempt.job if attempt else self._runners.scheduler.in_hand
        # It may be a task that a handler has started.
        context = task.get_context() if hasattr(task, "get_context") else _running_context(self._loop_thread)
        scope = context.get(SCOPE) if context else None
        return scope.job if scope and scope.shared is self._limits else None

    def _assess(self, now: float) -> None:
        self._ask(now)
        self._busy.append((now, self._busy_time()))
        for window in (self._samples, self._weights, self._busy):
            while window and window[0][0] < now - _WINDOW:
                window.popleft()
        spent: Counter[Any] = Counter()
        for sample in self._samples:
            spent[sample.operator] += sample.weight  # type: ignore[assignment]
        span = max(now - self._busy[0][0], _WINDOW / 2)
        sampled = max(sum(weight for _, weight in self._weights), _WINDOW / 4)
        self.shares = {operator.name: seconds / sampled for operator, seconds in spent.items()}
        self.load = min(1, max(self._busy[-1][1] - self._busy[0][1], spent.total()) / span)
        calls = [(operator, seconds) for operator, seconds in spent.most_common() if isinstance(operator, Call)]
        self._suspect = None
        if calls:
            self._examine(now, *calls[0])

    def _examine(self, now: float, operator: Operator, seconds: float) -> None:
        samples = [sample for sample in self._samples if sample.operator is operator]
        each = seconds / (samples[-1].calls - samples[0].calls + 1)
        if each < _SLOW_CALL or seconds < _MUCH_OF_THE_WINDOW / 4 or samples[-1].at < now - 2 * _ASSESS_EVERY:
            return
        self._suspect = operator
        again = sum(sample.again for sample in samples)
        if seconds >= _MUCH_OF_THE_WINDOW and again >= max(10, len(samples) / 4) and self._held < _LONG_CALL:
            self._blame(now, operator.name, f"holds it {self.shares[operator.name]:.0%} of the time", self._place)

    def _blame(self, now: float, step: str | None, deed: str, place: str) -> None:
        summary = f"{f'Step {step}' if step else 'Code outside the steps'} blocks the event loop: it {deed}{place}."
        remedy = "Await the slow call, or move it to a thread with asyncio.to_thread."
        if step:
            remedy = 'Await the slow call, or use a plain function with run_in="thread" (or "process" if it computes).'
        self._blocked = (now, verdict := Verdict("blocked_loop", summary, remedy, step))
        if now > self._warned.get(step, -math.inf) + _WARN_EVERY:
            self._warned[step] = now
            log.warning("%s", verdict)

    def _ask(self, now: float) -> None:
        if self._asked is None:
            self._asked = now
            with suppress(RuntimeError):  # The loop was closed with the worker still on it.
                self._loop.call_soon_threadsafe(self._answer)
        if self._loop.is_closed():
            self._ended.set()

    def _answer(self) -> None:
        self._asked = None

    def _busy_time(self) -> float:
        """Counts the wait for a core too, where that is known: a throttled container is as short of CPU as any."""
        try:
            running, runnable = self._scheduling.read_text().split()[:2]
        except (OSError, ValueError):
            return self._cpu_time()
        return (int(running) + int(runnable)) / 1e9 or self._cpu_time()

    def _where(self) -> str:
        """The innermost line of the user's own."""
        for frame in _frames_of(self._loop_thread):
            path = frame.f_code.co_filename
            if path.startswith(_LIBRARIES[0]):
                break
            if not path.startswith((*_LIBRARIES, "<frozen")) and "site-packages" not in path:
                return f", at {printable(Path(path).name)}:{frame.f_lineno}"
        return ""


def _cpu_clock() -> Callable[[], float]:
    """The CPU time of the calling thread, for another to read."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return time.process_time
    return partial(time.clock_gettime, time.pthread_getcpuclockid(threading.get_ident()))


def _long_collections() -> int:
    """The full ones, or all of them where the threshold makes them rare."""
    generations = gc.get_stats()[-1:] if gc.get_threshold()[0] < 100_000 else gc.get_stats()
    return sum(int(each["collections"]) for each in generations)


def _running_context(thread: int) -> Any:
    """Before Python 3.12, only the loop's handle tells a task's context."""
    for frame in _frames_of(thread):
        if frame.f_code is asyncio.Handle._run.__code__:
            with _no_collections():
                return getattr(frame.f_locals.get("self"), "_context", None)
    return None


def _frames_of(thread: int) -> list[FrameType]:
    """From the innermost on."""
    frames = []
    with _no_collections():
        frame = sys._current_frames().get(thread)
        while frame:
            frames.append(frame)
            frame = frame.f_back
    return frames


@contextmanager
def _no_collections() -> Iterator[None]:
    """Python 3.11 may collect garbage while it makes the object of another thread's frame.

    A finalizer can then let that thread run on and leave the frame, so the object is made from freed memory.
    """
    with _READING_FRAMES:
        must_pause = sys.version_info < (3, 12) and gc.isenabled()
        if must_pause:
            gc.disable()
        try:
            yield
        finally:
            if must_pause:
                gc.enable()
