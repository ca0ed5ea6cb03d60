import pytest

from tests.chaos.witness import PATIENCE, Witness
from tests.support.checkers import Broken, History, Loud


def status(committed, kind="none"):
    partition = {"topic": "in", "partition": 0, "committed": committed, "backlog": 0, "parked": 0}
    return {"verdict": {"kind": kind, "summary": f"It is {kind}."}, "partitions": [partition]}


def judge(statuses, exit_status=None):
    witness = Witness()
    for second, each in enumerate([status(0), status(1), *statuses]):
        witness.see(second, each, {0: 10})
    if exit_status is not None:
        witness.exited(exit_status, "bye")
    History(endings=witness.endings).check(Loud())


def test_a_worker_may_work_rest_name_what_blocks_it_or_fail():
    judge([status(offset // 2) for offset in range(2, 20)])
    judge([status(10)] * 3 * PATIENCE)
    judge([status(1, "broker")] * 3 * PATIENCE)
    judge([], exit_status=1)


@pytest.mark.parametrize("later", [status(1), None], ids=["caught up", "no answer"])
def test_it_may_not_stand_still_in_silence(later):
    with pytest.raises(Broken, match="looks healthy"):
        judge([status(1, "broker"), *[later] * 2 * PATIENCE])


def test_it_may_not_exit_as_if_it_had_finished():
    with pytest.raises(Broken, match="exited 0"):
        judge([], exit_status=0)
