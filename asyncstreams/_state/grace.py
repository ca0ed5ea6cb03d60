"""Keeps what has closed closed, when a deploy raises `grace`.

A closed window leaves no row, so a longer grace would open it anew and give a second, partial result. Each commit
therefore says which shift the task's stores ran with. A task that is taken over with a greater one notes the event
time at the change, and what had closed by then is still judged by the old shift.
"""

from collections.abc import Iterable, Sequence

from asyncstreams._api.durations import MAX_TIME, MIN_TIME
from asyncstreams._formats.progress import Period, Progress
from asyncstreams._state.keyed import StoreInfo


def take_over(stores: Iterable[StoreInfo], task: int, commits: Sequence[Progress], time: int) -> list[Period]:
    """Tells the stores of the task's periods of shorter grace, and returns what its commits must hold."""
    saved = next((commit.periods for commit in commits if commit.periods), [])
    settled = not any(commit.gaps or commit.parked for commit in commits)  # No record has a stamp before `time`.
    periods = []
    for store in stores:
        own = [period for period in saved if period.store == store.name]
        last = next((period.shift for period in own if period.until == MAX_TIME), 0)
        past = [period for period in own if period.until != MAX_TIME]
        if last < store.shift and time != MIN_TIME:
            past.append(Period(store.name, time, last))
        if settled:
            past = [period for period in past if period.until - period.shift > time - store.shift]
        store.raised.pop(task, None)
        if past:
            store.raised[task] = [(period.until, store.shift - period.shift) for period in past]
        periods += past
        if store.shift:
            periods.append(Period(store.name, MAX_TIME, store.shift))
    return periods
