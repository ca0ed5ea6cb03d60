import base64
import json
import zlib
from random import Random

import msgspec
import pytest
from aiokafka.partitioner import murmur2

from asyncstreams._formats import Unreadable, membership, partitioner, progress
from tests.formats.samples import SAMPLES, derived_names, load, raw

BYTES = {name: raw(text) for name, text in load("bytes.json").items()}


def inflated(data):
    """Builds of zlib may deflate the same bytes differently."""
    if not data.startswith(b"asyncstreams:"):
        return data
    prefix, version, _, body = data.split(b":")
    *summary, detail = msgspec.msgpack.decode(base64.b64decode(body))
    return prefix, version, summary, zlib.decompress(detail, -15) if detail and isinstance(detail, bytes) else detail


@pytest.mark.parametrize("name", SAMPLES)
def test_it_writes_the_golden_bytes(name):
    assert inflated(SAMPLES[name].write(SAMPLES[name].value)) == inflated(BYTES[name])


@pytest.mark.parametrize("name", BYTES)
def test_it_opens_the_golden_bytes(name):
    assert SAMPLES[name].read(BYTES[name]) == SAMPLES[name].value


def test_names_and_ids_are_the_golden_ones():
    assert derived_names() == load("names.json")


def test_keys_are_placed_as_java_places_them():
    assert partitioner.murmur2(b"100:48069") % 12 == 9
    random = Random(0)
    for key in (random.randbytes(size % 40) for size in range(1000)):
        assert partitioner.murmur2(key) == murmur2(key) & 0x7FFFFFFF


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("progress with every field", b"asyncstreams:1:", b"asyncstreams:2:"),
        ("changelog key", b"\1", b"\2"),
        ("changelog key with a sub", b"\1", b"\2"),
        ("row", b"\1", b"\2"),
        ("row due in event time", b"\1", b"\2"),
        ("checkpoint", b"\1", b"\2"),
        ("stamp", b"\1", b"\2"),
        ("watermark", b"\1", b"\2"),
        ("dead letter", b'letter", "1"', b'letter", "2"'),
        ("manifest", b'"version":1', b'"version":2'),
        ("skip", b'"version":1', b'"version":2'),
    ],
)
def test_a_newer_version_is_refused_by_name(name, old, new):
    with pytest.raises(Unreadable, match=r"format version 2, .* newer release"):
        SAMPLES[name].read(BYTES[name].replace(old, new, 1))


def test_workers_of_different_versions_stand_by_for_each_other():
    assert membership.decode_subscription(BYTES["offer"].replace(b'"version":1', b'"version":2')) is None
    assert membership.decode_assignment(BYTES["terms"].replace(b'"version":1', b'"version":2')).standby


@pytest.mark.parametrize("name", ["offer", "terms", "manifest"])
def test_a_later_release_may_add_fields(name):
    assert SAMPLES[name].read(b'{"added":1,' + BYTES[name][1:]) == SAMPLES[name].value


@pytest.mark.parametrize(
    ("name", "size"),
    [("changelog key", 2), ("changelog key with a sub", 10), ("row", 0), ("row due in event time", 9), ("stamp", 33)],
)
def test_bytes_that_are_cut_short_are_refused(name, size):
    with pytest.raises(Unreadable):
        SAMPLES[name].read(BYTES[name][:size])


def damaged(data, random):
    at = random.randrange(len(data))
    return random.choice([data[:at], data[:at] + random.randbytes(1) + data[at + 1 :], data[:at] + data[at + 1 :]])


@pytest.mark.parametrize("name", [name for name in BYTES if not name.startswith(("progress", "dead letter"))])
def test_damage_raises_no_other_error(name):
    random, noticed = Random(name), 0
    for _ in range(300):
        try:
            noticed += SAMPLES[name].read(damaged(BYTES[name], random)) in (None, membership.decode_assignment(b""))
        except Unreadable:
            noticed += 1
    assert noticed


@pytest.mark.parametrize("field", ["letter", "group", "attempts", "id", "partition", "offset", "timestamp"])
def test_a_dead_letter_with_a_damaged_header_is_refused(field):
    headers = [
        [name, "\xff" if name == f"asyncstreams.{field}" else text] for name, text in json.loads(BYTES["dead letter"])
    ]
    with pytest.raises(Unreadable, match="dead letter at offset 0 is damaged"):
        SAMPLES["dead letter"].read(json.dumps(headers).encode())


def test_damaged_progress_is_never_read_as_other_progress():
    sample, random = SAMPLES["progress with every field"], Random(0)
    for _ in range(3000):
        text = damaged(BYTES["progress with every field"], random).decode("latin-1")
        try:
            summary = progress.decode_summary(text)
        except Unreadable:
            continue
        assert summary is None or progress.decode(summary, summary.detail) == sample.value
