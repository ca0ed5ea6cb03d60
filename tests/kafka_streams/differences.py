"""The deliberate differences from Kafka Streams, which docs/kafka-streams.md lists.

Each function says whether its difference explains all that the two engines disagree on. None of them excuses this
engine: it must give the model's results in any case.
"""

from collections import Counter

from tests.event_time import model
from tests.kafka_streams.cases import STREAM_JOINS, WINDOWS


def _for_each_key(case, results_of):
    keys = model.by_key(model.stamped(case.events))
    return Counter((key, *result) for key, events in keys.items() for result in results_of(events))


def modelled(case):
    if case.kind in WINDOWS:
        return _for_each_key(case, lambda each: model.windows(case.kind, each, case.size, case.step, case.grace).final)
    if case.kind in STREAM_JOINS:
        return _for_each_key(case, lambda each: model.stream_join(case.kind, each, case.size, case.grace))
    return _for_each_key(case, lambda each: model.table_join(each, keep_unmatched=case.kind.startswith("left")))


def closed_sessions_reopen(case, ours, theirs):
    return theirs == _for_each_key(case, lambda each: model.session(each, case.size, case.grace, reopens=True).final)


def _their_join(case, *, hasty):
    def is_kept(earlier, event):
        side = (each.time for each in case.events if each.topic == earlier.topic and each.value < event.value)
        return max(side) < earlier.time + 2 * case.size + case.grace

    def waits(event):
        return not hasty or event.stamp <= event.time + case.size

    return _for_each_key(case, lambda each: model.stream_join(case.kind, each, case.size, case.grace, is_kept, waits))


def join_sides_expire_apart(case, ours, theirs):
    """Each side's store goes by its own greatest timestamp, and forgets a record a millisecond sooner."""
    return theirs == _their_join(case, hasty=False)


def unmatched_during_grace(case, ours, theirs):
    """Besides that, a record that comes during its grace and finds no partner is reported at once."""
    return theirs == _their_join(case, hasty=True)


def unmatched_overtaken(case, ours, theirs):
    """Besides those, an unmatched row can be put off past its window, and is dropped if a partner comes meanwhile."""
    expected = _their_join(case, hasty=True)
    matched = {value for _, _, *values in theirs if None not in values for value in values}
    return theirs <= expected and all(None in values and matched & set(values) for _, _, *values in expected - theirs)


def sliding_windows_past_grace(case, ours, theirs):
    """Only windows that hold a record which was past its grace, or that start right after one, may differ."""
    overdue = [event for event in model.stamped(case.events) if event.stamp > event.time + case.grace]
    return all(
        any(event.key == key and start - 1 <= event.time <= end for event in overdue)
        for key, start, end, _ in (ours - theirs) + (theirs - ours)
    )


DIFFERENCES = {
    "session": [closed_sessions_reopen],
    "sliding": [sliding_windows_past_grace],
    "inner": [join_sides_expire_apart],
    "left": [join_sides_expire_apart, unmatched_during_grace, unmatched_overtaken],
    "outer": [join_sides_expire_apart, unmatched_during_grace, unmatched_overtaken],
}
