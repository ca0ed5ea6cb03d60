"""`until_caught_up`: every worker exits 0 once all that was there at the start has had its effects."""

import asyncio
from collections import Counter

from asyncstreams import Topology
from tests.scenarios.apps import relay, tally
from tests.scenarios.rig import keys
from tests.support.outsider import eventually


def test_a_worker_that_is_done_waits_for_its_peer(rig):
    rig.create(2)
    rig.feed(keys(100), partition=0)
    rig.feed(["stuck"], partition=1)
    workers = [rig.spawn("tally", until_caught_up=True) for _ in range(2)]
    rig.await_members(2)
    eventually(lambda: rig.committed()[0] == 100)
    assert [worker.process.poll() for worker in workers] == [None, None]
    rig.release()
    assert [worker.wait() for worker in workers] == [0, 0]
    assert rig.committed() == [100, 1]
    rig.check_exact()


def test_it_follows_records_through_a_chain_of_key_by(rig):
    async def dawdle(id: int) -> int:
        await asyncio.sleep(0.3 if id == 99 else 0)
        return id

    topology = Topology(rig.group)
    stream = topology.source(rig.source, value=int)
    for modulus in 7, 5, 3:
        stream = stream.key_by(lambda id, by=modulus: str(id % by), name=f"by-{modulus}", key=str).map(dawdle)
    stream.count(name="n").changes().sink(rig.sink)
    rig.create(2)
    rig.feed(keys(100))
    rig.catch_up(topology)
    eventually(lambda: rig.kafka.is_settled(rig.sink))
    assert Counter(record.key() for record in rig.kafka.scan(rig.sink)) == {b"0": 34, b"1": 33, b"2": 33}


def test_partitions_that_are_empty_or_emptied_count_as_caught_up(rig):
    rig.create(3)
    rig.catch_up(relay(rig, group=f"{rig.group}-early"))
    rig.kafka.send(rig.source, [("gone", "-1")], partition=1)
    rig.kafka.trim(rig.source, 1, partition=1)
    rig.feed(keys(10), partition=2)
    rig.catch_up(tally(rig))
    assert rig.committed() == [0, 1, 10]
    rig.check_exact()


def test_markers_aborted_records_and_an_open_transaction_are_not_waited_for(rig):
    rig.create()
    producer = rig.kafka.producer(transactional_id=f"{rig.group}-upstream")
    producer.init_transactions()
    for id, end in enumerate([producer.commit_transaction, producer.abort_transaction, producer.flush]):
        producer.begin_transaction()
        producer.produce(rig.source, str(id), "k")
        producer.flush()
        end()
    rig.catch_up(relay(rig))
    assert (rig.outputs(), rig.committed()) == ([[0]], [4])
    producer.commit_transaction()
    eventually(lambda: rig.kafka.is_settled(rig.source))
    rig.catch_up(relay(rig))
    assert (rig.outputs(), rig.committed()) == ([[0], [2]], [6])


def test_records_that_keep_coming_do_not_keep_it_running(rig):
    async def echo(id: int) -> int:
        await asyncio.to_thread(rig.kafka.send, rig.source, [("k", str(id + 1))])
        return id

    topology = Topology(rig.group)
    topology.source(rig.source, value=int).map(echo).key_by(str, name="again", key=str).count(name="n")
    rig.create()
    rig.feed(["k"])
    rig.catch_up(topology)
    assert 1 <= rig.committed()[0] < rig.kafka.ends(rig.source)[0]
