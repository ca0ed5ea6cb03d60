"""Shorthand for tests whose times are whole seconds since 1970."""

from asyncstreams import Windowed


async def send(harness, topic, *records, wait=True):
    """Each record is (key, seconds, value), or (key, seconds) with the seconds as its value too."""
    for key, seconds, *value in records:
        await harness.send(topic, *value or [seconds], key, timestamp=round(seconds * 1000), wait=wait)


def in_seconds(window):
    return window.start.timestamp(), window.end.timestamp(), window.value


def windows(harness, topic):
    return [(record.key, *in_seconds(record.value)) for record in harness.read(topic, Windowed)]


def values(harness, topic, *kind):
    return [record.value for record in harness.read(topic, *kind)]
