"""What windows and joins must give, worked out by brute force. It shares nothing with the engine.

Times are milliseconds. Each function takes the events of one key in the order in which they run, and a window's
total is the tuple of its values in the order in which they were folded.
"""

from itertools import accumulate
from typing import NamedTuple


class Event(NamedTuple):
    topic: str
    key: str
    time: int
    value: int | None
    stamp: int = 0  # Event time when it is dispatched.


class Windows(NamedTuple):
    changes: list  # (start, end, total), as is `final`.
    final: list
    late: list


def stamped(events):
    highs = accumulate((event.time for event in events), max)
    return [event._replace(stamp=high) for event, high in zip(events, highs, strict=True)]


def merged(first, second):
    """Two partitions as a backfill reads them: the earlier head goes next, and `first` wins ties."""
    first, second, events = list(first), list(second), []
    while first and second:
        events.append((first if first[0].time <= second[0].time else second).pop(0))
    return events + first + second


def by_key(events):
    keys = {}
    for event in events:
        keys.setdefault(event.key, []).append(event)
    return keys


def hopping(events, size, step, grace):
    totals, changes, late = {}, [], []
    for event in events:
        starts = [
            start
            for start in range(0, event.time + 1, step)
            if event.time < start + size and event.stamp < start + size + grace
        ]
        for start in starts:
            totals[start] = (*totals.get(start, ()), event.value)
            changes.append((start, start + size, totals[start]))
        if not starts:
            late.append(event.value)
    return Windows(changes, [(start, start + size, totals[start]) for start in sorted(totals)], late)


def sliding(events, size, grace):
    starts, counted, changes, late = set(), [], [], []

    def window(start):
        inside = (each for each in counted if start <= each.time <= start + size and is_open(start, each))
        return start, start + size, tuple(each.value for each in inside)

    def is_open(start, event):
        return event.stamp <= start + size + grace

    for event in events:
        own, following = max(0, event.time - size), event.time + 1
        holding = [start for start in starts | {own} if start <= event.time <= start + size and is_open(start, event)]
        if not holding:
            late.append(event.value)
            continue
        counted.append(event)
        changed = sorted({*holding, following} - ({following} & starts))
        starts.update(changed)
        changes += [each for each in map(window, changed) if each[2]]
    return Windows(changes, [each for each in map(window, sorted(starts)) if each[2]], late)


def session(events, gap, grace, *, reopens=False):
    """With `reopens`, a record that is on time also takes in the sessions near it that have closed."""
    sessions, reported, changes, late = [], [], [], []
    for event in events:
        near = sorted(
            (start, end, total)
            for start, end, total in sessions
            if start - gap <= event.time <= end + gap and (reopens or event.stamp <= end + gap + grace)
        )
        times = [event.time, *(time for start, end, _ in near for time in (start, end))]
        if event.stamp > max(times) + gap + grace:
            late.append(event.value)
            continue
        changes.append((min(times), max(times), (*(value for *_, total in near for value in total), event.value)))
        reported += [each for each in near if event.stamp > each[1] + gap + grace]
        sessions = [each for each in sessions if each not in near] + changes[-1:]
    return Windows(changes, sorted(reported + sessions, key=lambda each: each[1]), late)


def windows(kind, events, size, step, grace):
    if kind in ("tumbling", "hopping"):
        return hopping(events, size, step, grace)
    return (sliding if kind == "sliding" else session)(events, size, grace)


UNMATCHED_SIDES = {"inner": (), "left": ("left",), "outer": ("left", "right")}


def pair(event, partner=None):
    """A join's result: its timestamp, its left value and its right value."""
    values = {each.topic: each.value for each in (event, partner) if each}
    return max(each.time for each in (event, partner) if each), values.get("left"), values.get("right")


def stream_join(kind, events, within, grace, is_kept=None, waits=lambda _: True):
    """`is_kept(earlier, event)` says whether the join still has an earlier record when `event` comes.

    `waits(event)` says whether one that finds no partner waits for its window to close.
    """
    is_kept = is_kept or (lambda earlier, event: event.stamp <= earlier.time + 2 * within + grace)
    results, satisfied = [], set()
    for at, event in enumerate(events):
        for earlier in events[:at]:
            if earlier.topic != event.topic and abs(earlier.time - event.time) <= within and is_kept(earlier, event):
                results.append(pair(event, earlier))
                in_time = waits(earlier) and event.stamp <= earlier.time + within + grace
                satisfied |= {event, earlier} if in_time else {event}
    return results + [pair(each) for each in events if each.topic in UNMATCHED_SIDES[kind] and each not in satisfied]


def table_join(events, *, keep_unmatched):
    """The events of topic "right" are the table's."""
    current, results = None, []
    for event in events:
        if event.topic == "right":
            current = event.value
        elif current is not None or keep_unmatched:
            results.append((event.time, event.value, current))
    return results
