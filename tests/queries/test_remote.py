"""`remote=True` among workers on the in-memory broker."""

import asyncio

import msgspec
import pytest

from asyncstreams import NotLocal, UsageError
from asyncstreams._broker.protocol import Partition
from asyncstreams._formats import membership
from asyncstreams._formats.partitioner import partition_of
from asyncstreams._worker import assignor
from tests.observe.rig import until
from tests.queries.group import COUNTS, key_of, launch, pairs, start, until_counted, until_shared
from tests.support.checkers import History
from tests.support.tables import WholeScan

pytestmark = pytest.mark.usefixtures("small_pages")


async def test_any_worker_answers_for_any_key(rig):
    _, counts, launches = await start(rig, {}, {})
    for app in (each.app for each in launches):
        found = await asyncio.gather(*(app.get(counts, key, remote=True) for key in [*COUNTS, "absent"]))
        assert found == [*COUNTS.values(), None]
        History().check(WholeScan("counts", COUNTS, await pairs(app.scan(counts, remote=True))))
        teens = [key async for key, _ in app.scan(counts, prefix="k1", remote=True)]
        assert sorted(teens) == sorted(key for key in COUNTS if key.startswith("k1"))
        assert len(await pairs(app.scan(counts))) < len(COUNTS)
    assert all(each.app.status().queries_answered > 10 for each in launches)


async def test_a_key_that_another_partitioner_placed_is_found(rig):
    _, counts, launches = await start(rig, {}, {})
    strays = {f"stray{number}": 1 for number in range(12)}
    for number, key in enumerate(strays):
        elsewhere = (partition_of(key.encode(), 4) + 1 + number % 3) % 4
        rig.cluster.append(Partition("in", elsewhere), key.encode(), b"0", rig.wall(), ())
    await until_counted([each.app for each in launches], counts, COUNTS | strays)
    assert {key: await launches[0].app.get(counts, key, remote=True) for key in strays} == strays


async def test_scans_go_on_through_a_join_and_a_crash(rig):
    topology, counts, [first] = await start(rig, {})
    local = first.app.scan(counts)
    await anext(local)
    scans = [first.app.scan(counts, remote=True) for _ in range(0, len(COUNTS), 5)]
    found = [[await anext(scan) for _ in range(5 * number)] for number, scan in enumerate(scans)]
    second = launch(rig, topology)
    await until_shared([first.app, second.app])
    with pytest.raises(NotLocal, match=r"The scan is incomplete\. The partition .* has moved"):
        await pairs(local)
    for scan, rows in zip(scans, found, strict=True):
        rows += [await anext(scan) for _ in range(4)]
    key = await key_of(second.app, counts)
    second.worker.context.broker.disconnect(expire=False)
    second.abort()
    count, *rests = await asyncio.gather(first.app.get(counts, key, remote=True), *map(pairs, scans))
    assert count == 2
    for rows, rest in zip(found, rests, strict=True):
        History().check(WholeScan("counts", COUNTS, rows + rest))


async def test_a_query_gives_up_at_its_deadline(rig):
    _, counts, [first, second] = await start(rig, {"session_timeout": 0.1}, {"session_timeout": 60, "advertise": "b"})
    key = await key_of(second.app, counts)
    second.worker.context.broker.disconnect(expire=False)
    second.abort()
    await asyncio.wait([second.task])
    with pytest.raises(NotLocal, match=r"no answer within 0\.3 s.*127\.0\.0\.1.*cannot be reached") as raised:
        await first.app.get(counts, key, remote=True)
    assert raised.value.owner == "b"


async def test_a_static_member_that_returns_gives_out_its_new_port(rig):
    topology, counts, [first, second] = await start(rig, {}, {"instance_id": "b", "session_timeout": 60})
    await second.stop()
    launch(rig, topology, instance_id="b")
    assert dict(await pairs(first.app.scan(counts, remote=True))) == COUNTS


async def test_without_a_token_a_worker_neither_answers_nor_asks(rig):
    _, counts, [first, second] = await start(rig, {}, {"query_token": None})
    assert not second.worker.membership.query_address
    with pytest.raises(NotLocal, match=r"answers no queries\. Give it the same query_token"):
        await pairs(first.app.scan(counts, remote=True))
    with pytest.raises(UsageError, match="give every worker the same query_token"):
        await second.app.get(counts, await key_of(first.app, counts), remote=True)
    assert await second.app.get(counts, await key_of(second.app, counts), remote=True) == 2


async def test_a_leader_that_knows_no_queries_is_named(rig, monkeypatch):
    def as_first_release(members, counts, assign=assignor.assign):
        offers = {name: membership.decode_subscription(data) for name, data in members.items()}
        known = {name: msgspec.structs.replace(offer, holdings=None, queries="") for name, offer in offers.items()}
        shares = assign({name: membership.encode(offer) for name, offer in known.items()}, counts)
        for name, share in shares.items():
            terms = msgspec.structs.replace(membership.decode_assignment(share.data), moves=None)
            shares[name] = share._replace(data=membership.encode(terms))
        return shares

    monkeypatch.setattr(assignor, "assign", as_first_release)
    _, counts, [first, _] = await start(rig, {}, {})
    with pytest.raises(NotLocal, match="leader runs the first release"):
        await pairs(first.app.scan(counts, remote=True))


async def test_a_query_waits_for_a_worker_that_is_starting(rig):
    topology, counts, [first] = await start(rig, {})
    await first.stop()
    second = launch(rig, topology)
    await second.started()
    assert await second.app.get(counts, "k1", remote=True) == 2
    await until(lambda: second.app.status().ready)
    await second.stop()
    with pytest.raises(NotLocal, match=r"^This worker is stopping"):
        await second.app.get(counts, "k1", remote=True)
