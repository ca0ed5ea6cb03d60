import zoneinfo
from collections import defaultdict
from datetime import UTC, datetime, time, timedelta

import pytest

from asyncstreams import AsyncStreamsError, Calendar, Topology, Tumbling, UsageError, Windowed
from asyncstreams._api.durations import epoch_ms, utc
from asyncstreams.testing import Harness
from tests.event_time import trial as trials
from tests.event_time.sending import send, values, windows
from tests.event_time.trial import Trial, as_window, assert_serial, results, seeds, stored_rows

QUARTER = 900_000
# A zone, and a moment at which its clocks changed.
CHANGES = [
    ("Europe/Berlin", "2026-03-29T01:00"),
    ("Europe/Berlin", "2026-10-25T01:00"),
    ("America/Sao_Paulo", "2018-11-04T03:00"),
    ("America/Sao_Paulo", "2019-02-17T02:00"),
    ("America/Havana", "2020-11-01T05:00"),
    ("Australia/Lord_Howe", "2026-04-04T15:00"),
    ("Pacific/Apia", "2011-12-30T10:00"),
]


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def counting(shape):
    topology = Topology("app")
    windowed = topology.source("in", value=int).window(shape)
    totals = windowed.count(name="n")
    totals.final().sink("final")
    windowed.late().sink("late")
    return topology, totals


def beginnings(unit, zone, start, around):
    """Watches the clock. A window begins when it first shows a time that belongs to a later one."""
    reach = 96 * {"day": 6, "week": 12, "month": 36}[unit] * QUARTER
    found, latest = [], ()
    for moment in range(around - reach, around + reach, QUARTER):
        shown = utc(moment).astimezone(zoneinfo.ZoneInfo(zone)).replace(tzinfo=None)
        day = shown - timedelta(hours=start.hour, minutes=start.minute)
        label = {"day": day.timetuple()[:3], "week": day.isocalendar()[:2], "month": (day.year, day.month)}[unit]
        if label > latest:
            found.append(moment)
            latest = label
    return found[1:]


@pytest.mark.parametrize(
    ("unit", "zone", "start", "moment", "begins", "hours"),
    [
        ("day", "Europe/Berlin", None, "2026-03-29T12:00", "2026-03-28T23:00", 23),
        ("day", "Europe/Berlin", None, "2026-10-25T22:59:59.999", "2026-10-24T22:00", 25),
        ("day", "Europe/Berlin", time(2, 30), "2026-03-29T01:00", "2026-03-29T01:00", 23.5),
        ("day", "Europe/Berlin", time(2, 30), "2026-03-29T00:59:59.999", "2026-03-28T01:30", 23.5),
        ("day", "Europe/Berlin", time(2, 30), "2026-10-25T01:15", "2026-10-25T00:30", 25),
        ("day", "America/St_Johns", None, "2010-11-07T02:45", "2010-11-07T02:30", 25),
        ("day", "Pacific/Apia", None, "2011-12-30T10:00", "2011-12-30T10:00", 24),
        ("day", "Asia/Kathmandu", None, "2026-01-01T18:14", "2025-12-31T18:15", 24),
        ("day", "Europe/Berlin", None, "1970-01-01T00:00", "1969-12-31T23:00", 24),
        ("week", "America/New_York", time(6), "2026-03-09T09:59", "2026-03-02T11:00", 167),
        ("month", "UTC", time(6), "2024-03-01T05:00", "2024-02-01T06:00", 29 * 24),
        ("month", "Asia/Tokyo", None, "2025-12-31T15:00", "2025-12-31T15:00", 31 * 24),
    ],
)
async def test_the_bounds_of_a_window(unit, zone, start, moment, begins, hours):
    topology, totals = counting(Calendar(unit, zone=zone, start=start))
    window = Windowed(at(begins), at(begins) + timedelta(hours=hours), 1)
    async with Harness(topology, start=at("2026-12-01")) as harness:
        await harness.send("in", 1, "a", timestamp=at(moment))
        assert await harness.get(totals, "a") == [window]
        await harness.send("in", 1, "clock", timestamp=epoch_ms(window.end) - 1)
        assert harness.read("final") == []
        await harness.send("in", 1, "clock", timestamp=window.end)
        [final] = [record for record in harness.read("final", Windowed[int]) if record.key == "a"]
        assert (final.value, final.timestamp_ms) == (window, epoch_ms(window.end) - 1)


@seeds(2)
@pytest.mark.parametrize(("zone", "change"), CHANGES)
async def test_results_around_a_clock_change_are_those_of_a_serial_run(zone, change, seed, monkeypatch):
    monkeypatch.setattr(trials, "END", epoch_ms(at("2027-06-01")))
    trial, change = Trial("calendar", zone, change, seed), epoch_ms(at(change))
    pick = trial.random.choice
    unit, start = pick(["day", "day", "week", "month"]), pick([time(0), time(2, 30), time(1, 45), time(23, 30)])
    grace, events = pick([0, 8 * QUARTER]), trial.events(["left"], disorder=30)
    middle = events[len(events) // 2].time
    events = [
        each._replace(time=change + max(-200, min(200, each.time - middle)) * QUARTER - pick([0, 1])) for each in events
    ]
    stream = trial.rekeyed(trial.source("left"), "by", lambda value: events[value].key, pick([0, 1]))
    windowed = stream.window(Calendar(unit, zone=zone, start=start, grace=grace / 1000))
    totals = windowed.aggregate(list, lambda total, value: [*total, value], name="totals", value=list[int])
    totals.final().sink("final")
    windowed.late().sink("late")
    harness = await trial.run(events)

    edges, held, late = beginnings(unit, zone, start, change), defaultdict(lambda: defaultdict(list)), defaultdict(list)
    for event in trial.stamped(events, "left"):
        bounds = max(edge for edge in edges if edge <= event.time), min(edge for edge in edges if edge > event.time)
        (held[event.key][bounds] if event.stamp < bounds[1] + grace else late[event.key]).append(event.value)
    expected = {key: sorted((*bounds, tuple(each)) for bounds, each in found.items()) for key, found in held.items()}
    assert_serial(expected, results(harness, "final", Windowed[list[int]], lambda record: as_window(record.value)))
    assert_serial(late, results(harness, "late", int, lambda record: record.value))
    assert stored_rows(harness) == 0


@pytest.mark.parametrize(
    "changed",
    [
        Calendar("week", zone="UTC"),
        Calendar("day", zone="Asia/Tokyo"),
        Calendar("day", zone="UTC", start=time(6)),
        Tumbling(86_400),
    ],
)
async def test_a_deploy_cannot_change_the_windows(deploy, changed):
    async with deploy(counting(Calendar("day", zone="UTC"))[0]) as harness:
        await send(harness, "in", ("a", 1))
    with pytest.raises(AsyncStreamsError, match="holds a calendar day zone=UTC start=00:00:00"):
        async with deploy(counting(changed)[0]):
            pass


async def test_a_longer_grace_keeps_a_day_open_and_reopens_none(deploy):
    day = 86_400
    async with deploy(counting(Calendar("day", zone="UTC"))[0]) as harness:
        await send(harness, "in", ("a", 1), ("a", day))
    async with deploy(counting(Calendar("day", zone="UTC", start=time(0), grace=60))[0]) as harness:
        await send(harness, "in", ("a", 2), ("a", 2 * day + 59), ("a", day + 1), ("a", 2 * day + 60))
        assert values(harness, "late") == [2]
        assert windows(harness, "final") == [("a", 0, day, 1), ("a", day, 2 * day, 2)]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"zone": "Europe/Berln"}, "Did you mean 'Europe/Berlin'"),
        ({"zone": "Europe"}, "no time zone 'Europe'"),
        ({"zone": ""}, "no time zone ''"),
        ({"zone": "+01:00"}, "no time zone"),
        ({"zone": "localtime"}, "an IANA name"),
        ({"zone": UTC}, "an IANA name as text"),
        ({"unit": "hour"}, "use Tumbling"),
        ({"start": "06:00"}, r"such as time\(6\)"),
        ({"start": time(6, tzinfo=UTC)}, "no tzinfo"),
    ],
)
def test_bad_arguments_are_refused(arguments, complaint):
    with pytest.raises(UsageError, match=complaint):
        Calendar(**{"unit": "day", "zone": "UTC"} | arguments)


async def test_a_system_without_time_zones_has_them_all_the_same():
    zoneinfo.reset_tzpath([])
    zoneinfo.ZoneInfo.clear_cache()
    try:
        topology, totals = counting(Calendar("day", zone="Asia/Tokyo"))
    finally:
        zoneinfo.reset_tzpath()
    async with Harness(topology, start=at("2026-01-01")) as harness:
        await harness.send("in", 1, "a")
        assert (await harness.get(totals, "a"))[0].start == at("2025-12-31T15:00")
