"""Mistakes and needs of a first day with the library."""

import pickle

import pytest

from asyncstreams import RecordError, Topology, UsageError
from asyncstreams._cli.commands import build_parser
from asyncstreams.testing import Harness


def copying():
    topology = Topology("copy")
    topology.source("in", value=int).sink("out")
    return topology


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda: Harness(copying), "Call a function that returns one"),
        (lambda: Harness(copying(), resources=["fake"]), "resources={http: fake}"),
        (lambda: Harness(copying(), partition=2), "Did you mean partitions?"),
    ],
)
def test_a_wrong_argument_of_the_harness_gives_the_fix(make, fix):
    with pytest.raises(UsageError) as caught:
        make()
    assert fix in str(caught.value)


async def test_a_harness_runs_only_inside_its_block_and_can_be_read_after_it():
    harness = Harness(copying())
    runs = (lambda: harness.send("in", 1), harness.advance, harness.restart, harness.replay)
    reads = (lambda: harness.read("out"), lambda: harness.dead_letters, lambda: harness.now, harness.status)
    for call in (*runs, *reads):
        with pytest.raises(UsageError, match="async with Harness"):
            await call()
    async with harness:
        await harness.send("in", 1, key="k")
    assert ([record.value for record in harness.read("out")], harness.dead_letters) == ([1], [])
    for call in runs:
        with pytest.raises(UsageError, match="async with Harness"):
            await call()


async def test_the_error_that_stopped_an_app_can_go_to_another_process():
    async with Harness(copying()) as harness:
        with pytest.raises(RecordError) as caught:
            await harness.send("in", b"{", key="k")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (RecordError, str(caught.value))
    assert (copy.step, copy.topic, copy.partition, copy.offset, copy.key) == ("source:in", "in", 0, 0, b"k")


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("bootstrap_servers", "brokers"),
        ("bootstrap.servers", "brokers"),
        ("consumer_group", "group"),
        ("group_id", "group"),
        ("auto_offset_reset", "offset_reset"),
        ("group_instance_id", "instance_id"),
    ],
)
def test_a_setting_by_another_clients_name_points_to_ours(given, meant):
    with pytest.raises(UsageError, match=f"Did you mean {meant}\\?"):
        Topology("copy", **{given: "x"})
    with pytest.raises(UsageError, match=f"Did you mean --{meant.replace('_', '-')}\\?"):
        build_parser().read(["run", "app:topology", f"--{given.replace('_', '-')}", "x"])


def test_a_variable_for_what_is_only_a_flag_names_the_flag(monkeypatch):
    monkeypatch.setenv("ASYNCSTREAMS_WORKERS", "2")
    with pytest.raises(UsageError, match="the flag --workers"):
        copying().running()
