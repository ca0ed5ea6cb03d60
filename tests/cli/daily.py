"""An app on real Kafka, handled with the command alone."""

import json
import textwrap

from tests.support.outsider import eventually


class Operator:
    """`@` stands for the group, in the app's code and on command lines."""

    def __init__(self, shell, outsider, group):
        self.shell = shell
        self.outsider = outsider
        self.group = group

    def app(self, code, **settings):
        settings = {"brokers": self.outsider.brokers, "commit_interval": 0.05} | settings
        head = (
            f"from typing import Annotated; from asyncstreams import serdes\ntopology = Topology('@', **{settings})\n"
        )
        self.shell.app((head + textwrap.dedent(code)).replace("@", self.group))

    def line(self, line):
        command, _, flags = line.partition(" ")
        return f"{command} app:topology {flags}".replace("@", self.group)

    def __call__(self, line, stdin="", **variables):
        return self.shell(self.line(line), stdin, **variables)

    def rows(self, line, *fields, stdin=""):
        """Whole rows, or one field of each, or a tuple of several."""
        result = self(line, stdin)
        assert result.status == 0, result.err
        rows = [json.loads(each) for each in result.out.splitlines()]
        if len(fields) == 1:
            return [row[fields[0]] for row in rows]
        return [tuple(row[field] for field in fields) for row in rows] if fields else rows

    def run(self):
        result = self("run --until-caught-up")
        assert result.status == 0, result.err
        topics = [topic for topic in self.outsider.topics() if topic.startswith(self.group)]
        eventually(lambda: all(map(self.outsider.is_settled, topics)))

    def write(self, topic, records, partition=-1):
        """Takes a key, a value and a timestamp for each."""
        producer = self.outsider.producer()
        for key, value, timestamp in records:
            producer.produce(topic.replace("@", self.group), value, key, partition, timestamp=timestamp)
        assert not producer.flush(30)
