"""What a worker does when its own code fails, or when it is stopped in the middle of something."""

import asyncio

from tests.runtime.apps import instant, passing
from tests.runtime.fleet import until


async def test_a_stop_is_clean_while_the_commit_before_a_rebalance_has_no_answer(fleet):
    async def no_answer(request):
        await asyncio.sleep(3600)

    fleet.cluster.create_topic("in", 2)
    worker = fleet.start(passing(instant), shutdown_timeout=1, commit_interval=60)
    await until(lambda: fleet.offset() == 0)
    worker.network.always("commit", no_answer)
    fleet.send(*"abcdef")
    await fleet.drained(within=1)
    fleet.start(passing(instant))
    await until(lambda: not worker.worker.membership.stable.is_set(), within=20)
    await worker.stop()
    assert worker.worker.context.shutdown.failure is None
