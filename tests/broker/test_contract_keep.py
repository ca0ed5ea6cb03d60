"""Partitions that a member keeps through a rebalance, on both brokers."""

import asyncio

from tests.broker.test_contract_support import long_enough, rig_on_both_brokers

rig = rig_on_both_brokers()


async def test_only_kept_partitions_are_delivered_during_a_rebalance_and_none_after_it(rig):
    kept, released = await rig.topic(2)
    worker = await rig.alone(kept.topic)
    drops, gate = [], asyncio.Event()
    worker.on_revoked = gate.wait
    worker.consumer.seek(kept, 0)
    worker.consumer.seek(released, 0)
    worker.consumer.keep([kept], lambda: drops.append(True))
    generation = worker.generation
    worker.consumer.subscribe([kept.topic])
    await worker.until(lambda: "revoked" in worker.calls)
    await rig.write(released, "unseen")
    await rig.write(kept, "during")
    await worker.until_at(kept, 1)

    gate.set()
    await worker.until_after(generation)
    await rig.write(kept, "after")
    await long_enough()
    assert (worker.values(kept), worker.values(released), drops) == (["during"], [], [])
