"""Each checker passes a faithful history, and fails one that breaks its promise."""

from dataclasses import replace

import pytest

from tests.support.checkers import (
    Bounded,
    Broken,
    Call,
    Commit,
    Ending,
    ExactlyOnce,
    History,
    Input,
    KeyOrder,
    Loud,
    NoBarrier,
    NoLoss,
    NoRedo,
    Output,
    SerialResults,
    WholeRecords,
    fold,
)

A1, B1, A2 = (
    Output("a1", fold(0, "a1"), at=5),
    Output("b1", fold(0, "b1"), at=1),
    Output("a2", fold(fold(0, "a1"), "a2"), at=6),
)
CALLS = [Call("a1", 0, 5), Call("b1", 0, 1), Call("bad", 1, 2), Call("a2", 5, 6)]
FAITHFUL = History(
    inputs=[Input(id, id[0], offset=n) for n, id in enumerate(["a1", "b1", "bad", "a2"])],
    calls=CALLS,
    outputs=[B1, A1, A2],
    commits=[Commit(0, 0, at=3, finished=[1, 2]), Commit(0, 4, at=7)],
    failing={"bad"},
    dead_letters=["bad"],
    samples={"buffered": [1, 4, 2]},
    endings=[Ending(True), Ending(False, said="waiting for a1"), Ending(False, exit_status=1)],
)
NO_BARRIER = NoBarrier(within=3, slow={"a"})
ALL = [
    *(KeyOrder(repeats=False), NO_BARRIER, NoLoss(), NoLoss(drained=False), NoRedo()),
    *(WholeRecords(), ExactlyOnce(), SerialResults(), Bounded(buffered=4), Loud()),
]


def test_a_faithful_history_passes():
    FAITHFUL.check(*ALL, SerialResults({"a": [1]}, {"a": [1]}))


@pytest.mark.parametrize(
    ("checker", "changes", "message"),
    [
        (KeyOrder(), {"outputs": [A2, A1]}, "outputs.*'a1' of key 'a' came after 'a2'"),
        (KeyOrder(), {"calls": [Call("a2", 0, 1), Call("a1", 1, 2)]}, "calls.*came after"),
        (KeyOrder(), {"calls": [Call("a1", 0, 5), Call("a2", 4, 6)]}, "twice at once"),
        (KeyOrder(repeats=False), {"outputs": [A1, A2, A1]}, "came after"),
        (NO_BARRIER, {"calls": [Call("b1", 5, 6)]}, "'b1' of key 'b' ended after 6 s"),
        (NO_BARRIER, {"commits": [Commit(0, 4, at=7)]}, "was committed after 7 s"),
        (NoLoss(), {"outputs": [B1, A1]}, "'a2' of key 'a' has no output"),
        (NoLoss(), {"branches": ["", "audit"]}, "no output on 'audit'"),
        (NoLoss(), {"dead_letters": []}, "no dead letter"),
        (NoLoss(), {"commits": [Commit(0, 1, at=4)]}, "'a1' was committed before"),
        (NoLoss(drained=False), {"outputs": [A1, A2]}, "'b1' of key 'b' has no output"),
        (NoRedo(), {"calls": [*CALLS, Call("b1", 4, 5)]}, "after its commit at 3"),
        (WholeRecords(), {"outputs": [Output("bad")]}, "failed, yet has an output"),
        (WholeRecords(), {"outputs": [A1._replace(at=4)]}, "before the record finished"),
        (ExactlyOnce(), {"outputs": [A1, A1]}, "appears 2 times"),
        (ExactlyOnce(), {"dead_letters": ["bad", "bad"]}, "2 times on 'dead letters'"),
        (ExactlyOnce(), {"outputs": [Output("ghost")]}, "comes from no input"),
        (SerialResults(), {"outputs": [Output("a2", fold(0, "a2"))]}, "'a2' has checksum"),
        (SerialResults({"a": [1]}, {"a": [1], "b": [2]}), {}, "'b' gave"),
        (Bounded(buffered=3), {}, "reached 4"),
        (Loud(), {"endings": [Ending(False)]}, "looks healthy"),
        (Loud(), {"endings": [Ending(False, "bye", exit_status=0)]}, "exited 0"),
    ],
)
def test_a_broken_promise_is_named(checker, changes, message):
    with pytest.raises(Broken, match=f"{type(checker).__name__}: .*{message}"):
        replace(FAITHFUL, **changes).check(checker)


def test_a_replay_after_a_crash_keeps_key_order():
    calls = [Call("a1", 0, 1), Call("a2", 1, None), Call("a1", 2, 3, process=1)]
    replace(FAITHFUL, calls=calls, outputs=[B1, A1, A2, A1, A2]).check(KeyOrder(), NoLoss())


def test_an_uncommitted_record_is_not_lost_yet():
    early = replace(FAITHFUL, outputs=[B1], commits=FAITHFUL.commits[:1])
    early.check(NoLoss(drained=False))


@pytest.mark.parametrize("checker", ALL, ids=lambda checker: type(checker).__name__)
def test_an_empty_history_proves_nothing(checker):
    with pytest.raises(Broken, match="nothing to judge"):
        History().check(checker)
