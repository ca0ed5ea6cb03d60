"""A topology or setting that cannot work gets one clear message before any record is read."""

import re

import pytest

from asyncstreams import Store, Topology, Tumbling, UsageError
from asyncstreams._config.settings import resolve
from asyncstreams.testing import Harness


async def later(value):
    return value


def ignore(record, ctx):
    pass


MISTAKES = {
    "has no source": lambda t: None,
    "needs at least one topic": lambda t: t.source(),
    "letters, digits": lambda t: t.source("no spaces"),
    "is read twice": lambda t: (t.source("a"), t.source("b", "a")),
    "order must be one of key, partition, none": lambda t: t.source("a", order="keys"),
    "timestamp= must be a plain function": lambda t: t.source("a", timestamp=later),
    "without calling it": lambda t: t.source("a").map(5),
    "no option timout. Did you mean timeout?": lambda t: t.source("a").map(later, timout=1),
    "Two steps are called x": lambda t: t.source("a").map(later, name="x").map(later, name="x"),
    "with no dots": lambda t: t.source("a").count(name="a.b"),
    "needs name=": lambda t: t.source("a").key_by(str).map(later),
    "or give key=": lambda t: t.source("a").key_by(lambda v: v, name="k").map(later),
    "or give value=": lambda t: t.source("a").map(later).key_by(str, name="k").map(later),
    "Annotate what its function returns": lambda t: t.source("a").aggregate(lambda: 0, lambda a, b: a, name="x"),
    "needs a factory": lambda t: t.source("a").aggregate(0, max, name="x"),
    "needs order='key'": lambda t: t.source("a", order="none").count(name="x"),
    "cannot be a pattern": lambda t: t.source(re.compile("a.*")).count(name="x"),
    "keep state under the name x": lambda t: t.source("a").process(ignore, [Store("x", int), Store("x", str)]),
    "takes a list of Store": lambda t: t.source("a").process(ignore, stores=Store("x", int)),
    "needs name= too": lambda t: t.source("a").process(ignore, on_timer=ignore),
    "from the same Topology": lambda t: t.source("a").merge(Topology("other").source("b")),
    "changes()": lambda t: t.source("a").merge(t.table("b")),
    "Set dead_letter too": lambda t: t.source("a").map(later, on_error="dead_letter"),
    "window takes": lambda t: t.source("a").window(Tumbling),
    "headers= takes": lambda t: t.source("a").sink("b", headers={"n": 5}),
    "complex": lambda t: t.source("a").sink("b", value=dict[complex, int]),
}


@pytest.mark.parametrize("message", MISTAKES)
async def test_a_mistake_is_named_with_its_fix(message):
    topology = Topology("app")
    with pytest.raises(UsageError, match=re.escape(message)):
        MISTAKES[message](topology)
        async with Harness(topology):
            pass


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"comit_interval": 1}, "comit_interval is not a setting. Did you mean commit_interval?"),
        ({"concurrency": 0}, "concurrency must be a whole number above 0"),
        ({"concurrency": True}, "concurrency must be a whole number above 0"),
        ({"commit_interval": float("nan")}, "must be a number of seconds or a timedelta"),
        ({"guarantee": "once"}, "at_least_once, exactly_once"),
        ({"brokers": "kafka://host:9092"}, "must be HOST:PORT"),
        ({"http": "localhost"}, "must be PORT or HOST:PORT"),
        ({"resources": [later]}, "decorated with @resource"),
    ],
)
def test_a_bad_setting_is_refused_at_once(settings, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        Topology("app", **settings)


def test_flag_beats_variable_beats_code():
    code = {"concurrency": 1, "commit_interval": 1, "failure_limit": 1, "create_topics": True}
    variables = {
        "ASYNCSTREAMS_CONCURRENCY": "2",
        "ASYNCSTREAMS_COMMIT_INTERVAL": "2.5",
        "ASYNCSTREAMS_CREATE_TOPICS": "0",
    }
    settings = resolve("app", code, variables | {"ASYNCSTREAMS_SERVICE_HOST": "x"}, {"concurrency": "3"})
    assert (settings.concurrency, settings.commit_interval, settings.failure_limit) == (3, 2.5, 1)
    assert (settings.group, settings.create_topics) == ("app", False)


async def test_a_misspelled_variable_is_refused(monkeypatch):
    monkeypatch.setenv("ASYNCSTREAMS_BROKER", "somewhere:1")
    with pytest.raises(UsageError, match="Did you mean ASYNCSTREAMS_BROKERS"):
        await Topology("app").run()


def test_secrets_are_never_shown():
    assert "hunter2" not in repr(resolve("app", {"sasl_password": "hunter2", "ssl_password": "hunter2"}, {}))
    for settings in ({"sasl_password": b"hunter2"}, {"brokers": "user:hunter2@host:9092"}):
        with pytest.raises(UsageError) as caught:
            Topology("app", **settings)
        assert "hunter2" not in str(caught.value)
