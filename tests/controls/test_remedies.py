"""What the status says of controls, and the commands in its verdicts."""

import shlex
import subprocess

import pytest

from asyncstreams import Breaker, Limit, Retry, Topology
from asyncstreams._cli.commands import build_parser
from asyncstreams._cli.control import read_arguments
from asyncstreams.testing import Harness
from tests.flow.rig import Spy, dead, one_step, outputs, send_all

NAMED = Topology("named", brokers="kafka:9092")
NAMED.source("in", value=int).map(abs)


def always_failing():
    return Spy(lambda value, call: OSError("down"))


async def paste(harness, command):
    """Has a real shell split the command, and the real parser read it."""
    script = f"""asyncstreams() {{ printf '%s\\0' "$@"; }}; {command}"""
    words = subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout.decode().split("\0")[:-1]
    args = build_parser().read(words)
    await getattr(harness.control, args.verb)(**read_arguments(args))


def verbs(verdict):
    assert verdict.remedy.endswith("  or  ".join(verdict.commands))
    return [shlex.split(command)[3:] for command in verdict.commands]


@pytest.mark.parametrize(
    "key",
    [b"two words", b'it\'s $HOME `x` "q" \\ ; *', b"--flag", b"", b"=x", "ключ".encode(), b"a\nb\x1b[2J", b"\xff\0"],
)
async def test_the_pasted_remedy_frees_exactly_the_stuck_key(key):
    spy = Spy(lambda value, call: OSError("down") if value < 2 else None)
    async with Harness(
        one_step(spy, retry=Retry(None, delay=20)),
    ) as harness:
        await harness.send("in", 0, key=key)
        await harness.advance(1)
        await harness.send("in", 1, key=b"other")
        await harness.send("in", 2, key=key)
        await harness.advance(10)
        retry, skip = harness.status().verdict.commands
        assert (retry + skip).isprintable()
        await paste(harness, retry)
        assert [value for _, value in spy.calls] == [0, 1, 0]
        await paste(harness, skip)
        assert (dead(harness), [each.value for each in harness.read("out", key=bytes)]) == ([0], [2])


async def test_a_key_that_the_status_cuts_short_is_in_no_command():
    async with Harness(one_step(always_failing(), name="call", retry=Retry(None))) as harness:
        await harness.send("in", 0, key="k" * 100 + "secret")
        await harness.advance(10)
        assert verbs(harness.status().verdict) == [["retry", "--step", "call"]]


@pytest.mark.parametrize(
    ("handler", "options", "count", "kind", "commands"),
    [
        (always_failing, {"retry": Retry(None), "breaker": Breaker(2)}, 20, "breaker", ["retry --step call"]),
        (always_failing, {"retry": Retry(None)}, 20, "failing_step", ["retry --step call", "pause --step call"]),
        (always_failing, {}, 9, "giving_up", ["pause --step call"]),
        (Spy, {"rate": Limit(1, per=60)}, 20, "rate_limit", ["set --step call --rate 2/60s"]),
        (lambda: Spy(seconds=1), {"concurrency": 2}, 99, "concurrency", ["set --step call --concurrency 4"]),
        (lambda: Spy(seconds=99), {}, 20, "slow_step", ["set --step call --timeout 10s"]),
        (lambda: Spy(seconds=99), {}, 1, "stuck_key", ["set --step call --timeout 10s", "skip --key 0"]),
    ],
)
async def test_a_verdict_has_the_commands_that_help(handler, options, count, kind, commands):
    async with Harness(one_step(handler(), name="call", **options), failure_limit=1000) as harness:
        await send_all(harness, range(count))
        await harness.advance(12)
        verdict = harness.status().verdict
        assert (verdict.kind, [" ".join(each) for each in verbs(verdict)]) == (kind, commands)
        await paste(harness, verdict.commands[-1])


@pytest.mark.parametrize(
    ("selector", "subject"),
    [
        ({}, "The whole app"),
        ({"key": "1"}, "Key '1'"),
        ({"step": "call"}, "Step call"),
        ({"tenant": "-a\tb"}, "Tenant"),
    ],
)
async def test_the_verdict_names_a_pause_and_says_how_to_lift_it(selector, subject):
    async with Harness(one_step(Spy(), name="call", source={"tenant": lambda _: "-a\tb"})) as harness:
        await harness.control.pause(**selector, reason="migration\x1b[2J")
        await harness.advance(300)
        assert harness.status().verdict.kind == "paused"
        await send_all(harness, [1, 1])
        status = harness.status()
        assert status.verdict.summary.startswith(subject)
        assert status.verdict.summary.endswith(r"for 5 min (migration\x1b[2J), with 2 records waiting in memory.")
        assert status.partitions[0].oldest.activity == "paused"
        assert status.verdict.commands == (status.controls[0].undo,)
        await paste(harness, status.controls[0].undo)
        assert (outputs(harness), harness.status().verdict.kind) == ([1, 1], "none")


async def test_a_pause_of_one_key_does_not_hide_another_that_is_stuck():
    async with Harness(one_step(always_failing(), retry=Retry(None))) as harness:
        await send_all(harness, [1])
        await harness.control.pause(key="1")
        await harness.advance(60)
        assert harness.status().verdict.kind == "paused"
        await send_all(harness, [2])
        await harness.advance(10)
        assert harness.status().verdict.summary.startswith("Key '2' has been stuck")


async def test_a_command_names_the_topology_and_the_group_that_it_runs_as():
    async with Harness(NAMED, group="named-eu") as harness:
        await harness.control.pause()
        (control,) = await harness.control.list()
        assert control.undo == f"asyncstreams control {__name__}:NAMED resume --group=named-eu"
