"""Plays each event, and gives its figures."""

import time
from collections.abc import Callable

from benchmarks.errors import Failure
from benchmarks.events.scene import Scene
from benchmarks.trials import Figures

STEADY_SECONDS = 3  # Three commits.
AFTERMATH_SECONDS = 2
OUTAGE_SECONDS = 0.2
COUNTED_SECONDS = 5


def join(scene: Scene) -> Figures:
    scene.start_worker()
    _settle(scene)
    return _pause(scene, lambda: scene.await_share(scene.start_worker()))


def stop(scene: Scene) -> Figures:
    return _lose_one_of_two(scene, lambda: scene.workers[1].stop())


def kill(scene: Scene) -> Figures:
    return _lose_one_of_two(scene, lambda: scene.workers[1].kill())


def silence(scene: Scene) -> Figures:
    def go_silent() -> None:
        with scene.proxy.black_hole():
            scene.idle(OUTAGE_SECONDS)

    scene.start_worker()
    _settle(scene)
    return _pause(scene, go_silent)


def empty_disk(scene: Scene) -> Figures:
    """Nothing is steady before a start, so the wait counts from the launch and the steady one is taken afterwards."""
    scene.start_worker()
    scene.await_answers()
    scene.workers[0].stop()
    scene.add_delay()
    launched = time.monotonic()
    scene.start_worker()
    scene.await_answers()
    ended = time.monotonic()
    scene.await_answers()
    longest = scene.ledger.longest_wait(launched, ended, since=launched)
    return _figures(longest, _steady_wait(scene), ended - launched)


def regroup(scene: Scene) -> Figures:
    """Counts all that the app writes to its own topics. Transaction markers take offsets too, so they are included."""
    scene.start_worker()
    scene.watch(lambda: _counted(scene) > 0, "closed no window")
    inputs = scene.ledger.sent
    written = _written_during(scene, COUNTED_SECONDS)
    inputs = scene.ledger.sent - inputs
    scene.prober.stop()
    scene.watch(lambda: _counted(scene) >= scene.ledger.sent, "did not count every input in a closed window")
    scene.idle(STEADY_SECONDS)
    written_idle = _written_during(scene, COUNTED_SECONDS)
    if excess := _counted(scene) - scene.ledger.sent:
        raise Failure(f"wrong output: its windows counted {excess} too many")
    return {"internal": written / inputs, "internal_idle": written_idle / COUNTED_SECONDS}


SCRIPTS = {script.__name__: script for script in (join, stop, kill, silence, empty_disk, regroup)}


def _lose_one_of_two(scene: Scene, end_worker: Callable[[], None]) -> Figures:
    """The work is shared before the state is stored, so only a standby can give the survivor the other's half."""
    scene.start_worker()
    scene.await_share(scene.start_worker())
    _settle(scene)
    scene.await_share(1)
    return _pause(scene, end_worker)


def _settle(scene: Scene) -> None:
    scene.await_answers()
    scene.store_state()
    scene.add_delay()
    scene.await_answers()


def _pause(scene: Scene, happen: Callable[[], None]) -> Figures:
    steady = _steady_wait(scene)
    began = time.monotonic()
    happen()
    scene.await_answers()
    took = time.monotonic() - began
    scene.idle(AFTERMATH_SECONDS)
    ended = time.monotonic()
    scene.await_answers()
    return _figures(scene.ledger.longest_wait(began, ended), steady, took)


def _steady_wait(scene: Scene) -> float:
    began = time.monotonic()
    scene.idle(STEADY_SECONDS)
    ended = time.monotonic()
    scene.await_answers()
    return scene.ledger.longest_wait(began, ended, since=began)


def _figures(longest: float, steady: float, took: float) -> Figures:
    return {"pause_s": max(0, longest - steady), "steady_s": steady, "took_s": took}


def _counted(scene: Scene) -> int:
    batches = scene.broker.read(scene.sink, scene.event.partitions)
    return sum(int(message.value()) for messages in batches for message in messages)


def _written_during(scene: Scene, seconds: float) -> int:
    internal = f"{scene.group}."
    before = scene.broker.total_length(internal)
    scene.idle(seconds)
    return scene.broker.total_length(internal) - before
