import asyncio
import math
import socket
import threading
import time

import anyio
import pytest

from asyncstreams._api.errors import UsageError
from asyncstreams._testing.virtual_time import START, Deadlock, VirtualClock

DAY = 86400


@pytest.fixture
async def clock():
    with VirtualClock(asyncio.get_running_loop()) as clock:
        yield clock


def now():
    return asyncio.get_running_loop().time()


async def sleep_often(times, delay):
    for _ in range(times):
        await asyncio.sleep(delay)


async def test_time_stands_still_while_real_time_passes(clock):
    sleeper = asyncio.create_task(asyncio.sleep(0.001))
    await asyncio.to_thread(time.sleep, 0.02)
    await clock.idle()
    assert now() == START
    assert not sleeper.done()
    await clock.advance(0.001)
    assert sleeper.done()


async def test_idle_waits_for_chains_of_callbacks_and_due_timers(clock):
    async def work():
        await sleep_often(100, 0)
        due = asyncio.Event()
        asyncio.get_running_loop().call_later(0, due.set)
        await due.wait()
        await sleep_often(100, 0)

    task = asyncio.create_task(work())
    await clock.idle()
    assert task.done()


async def test_idle_waits_for_io_that_has_arrived(clock):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        received = asyncio.create_task(asyncio.get_running_loop().sock_recv(ours, 10))
        await clock.idle()
        assert not received.done()
        theirs.send(b"hello")
        await clock.idle()
        assert received.result() == b"hello"


async def test_each_of_several_idlers_sees_an_idle_loop(clock):
    async def idle_then_work():
        await clock.idle()
        await sleep_often(10, 0)

    abandoned = asyncio.create_task(clock.idle())
    first = asyncio.create_task(idle_then_work())
    await asyncio.sleep(0)
    abandoned.cancel()
    await clock.idle()
    assert first.done()


async def test_a_loop_that_waits_for_a_thread_blocks_rather_than_spins(clock, monkeypatch):
    loop = asyncio.get_running_loop()
    timer, turns, run_once = loop.call_later(1e-6, print), [], loop._run_once
    monkeypatch.setattr(loop, "_run_once", lambda: (turns.append(1), run_once()))
    await asyncio.to_thread(time.sleep, 0.1)
    timer.cancel()
    assert 0 < len(turns) < 10


async def test_advance_fires_each_timer_at_its_own_time(clock):
    fired = []
    for delay in (3, 1, 2, 3.5):
        asyncio.get_running_loop().call_later(delay, lambda: fired.append(now() - START))
    await clock.advance(3)
    assert fired == [1, 2, 3]
    await clock.advance(0.25)
    assert (fired, now()) == ([1, 2, 3], START + 3.25)


async def test_advance_settles_before_time_moves_and_after_each_step(clock):
    settled = []

    async def settle():
        await clock.idle()
        await asyncio.to_thread(settled.append, now() - START)

    task = asyncio.create_task(sleep_often(2, 1))
    await clock.advance(5, settle)
    assert task.done()
    assert settled == [0, 1, 2, 5]


@pytest.mark.parametrize("age", [0, 30 * DAY, 3650 * DAY])
@pytest.mark.parametrize("times", [3, 7, 10, 1000])
async def test_sleeps_that_add_up_to_the_advance_finish_within_it(clock, age, times):
    await clock.advance(age)
    task = asyncio.create_task(sleep_often(times, 1 / times))
    await clock.advance(1)
    assert task.done()
    assert now() == START + age + 1


@pytest.mark.parametrize("age", [0, 30 * DAY, 3650 * DAY])
async def test_code_that_insists_on_its_own_deadline_neither_spins_nor_is_left_behind(clock, age):
    async def pace():
        deadline = now()
        for _ in range(10):
            deadline += 0.1
            while now() < deadline:
                await asyncio.sleep(deadline - now())

    await clock.advance(age)
    task = asyncio.create_task(pace())
    await clock.advance(1)
    assert task.done()


async def test_the_smallest_delay_moves_time(clock):
    clock.autojump = True
    await asyncio.sleep(1e-30)
    assert now() > START


async def test_timeouts_follow_the_clock(clock):
    async def under_anyio():
        with anyio.fail_after(60.1):
            await asyncio.Event().wait()

    tasks = [asyncio.create_task(under_anyio()), asyncio.create_task(asyncio.wait_for(asyncio.Event().wait(), 60.1))]
    await clock.advance(60)
    assert not any(task.done() for task in tasks)
    await clock.advance(0.1)
    assert [type(task.exception()) for task in tasks] == [TimeoutError, TimeoutError]


@pytest.mark.parametrize("seconds", [-1, math.inf, math.nan])
async def test_advance_refuses_what_is_no_duration(clock, seconds):
    with pytest.raises(UsageError, match="finite"):
        await clock.advance(seconds)


async def test_two_advances_cannot_overlap(clock):
    first = asyncio.create_task(clock.advance(1))
    await asyncio.sleep(0)
    with pytest.raises(UsageError, match="already advancing"):
        await clock.advance(1)
    await first
    assert now() == START + 1


async def test_autojump_goes_from_timer_to_timer(clock):
    clock.autojump = True
    await asyncio.gather(asyncio.sleep(30 * DAY), sleep_often(10, 0.1))
    assert now() == START + 30 * DAY


async def test_autojump_waits_while_threads_are_busy(clock):
    clock.autojump = True
    thread = asyncio.get_running_loop().run_in_executor(None, time.sleep, 0.02)
    clock.threads_busy = lambda: not thread.done()
    await asyncio.wait_for(thread, 0.001)
    assert now() == START


@pytest.mark.parametrize("wait", [lambda: asyncio.Event().wait(), lambda: asyncio.sleep(math.inf)])
def test_autojump_raises_when_nothing_can_ever_happen(wait):
    async def stuck_for_good():
        with VirtualClock(asyncio.get_running_loop()) as clock:
            clock.autojump = True
            await wait()

    with pytest.raises(Deadlock, match="stuck_for_good"):
        asyncio.run(stuck_for_good())


async def test_timers_keep_the_time_they_have_left_across_install_and_uninstall():
    loop, fired = asyncio.get_running_loop(), asyncio.Queue()
    loop.call_later(100, fired.put_nowait, "set before")
    with VirtualClock(loop) as clock:
        await clock.advance(90)
        assert fired.empty()
        await clock.advance(10)
        assert fired.get_nowait() == "set before"
        loop.call_later(0.01, fired.put_nowait, "left over")
        far = loop.call_later(100, fired.put_nowait, "far")
    assert loop.time() == pytest.approx(time.monotonic(), abs=5)
    assert far.when() - loop.time() == pytest.approx(100, abs=5)
    assert await asyncio.wait_for(fired.get(), 10) == "left over"
    far.cancel()


async def test_a_thread_wakes_the_loop(clock):
    woken = asyncio.Event()
    thread = threading.Timer(0.01, asyncio.get_running_loop().call_soon_threadsafe, [woken.set])
    thread.start()
    await woken.wait()
    thread.join()
    assert now() == START


async def test_a_second_install_is_refused_and_harms_nothing(clock):
    second = VirtualClock(asyncio.get_running_loop())
    for each in (clock, second):
        with pytest.raises(UsageError, match="already taken over"):
            each.install()
    second.uninstall()
    with pytest.raises(UsageError, match="not installed"):
        await second.idle()
    await clock.advance(1)
    assert now() == START + 1


def test_uvloop_is_refused():
    uvloop = pytest.importorskip("uvloop")

    async def install():
        VirtualClock(asyncio.get_running_loop()).install()

    with pytest.raises(UsageError, match=r"not uvloop\.Loop"):
        uvloop.run(install())
