"""The release's windows take a longer grace, and go back to the release with the grace that it knows."""

import asyncio
import json
import time
from contextlib import closing

from tests.support.outsider import Outsider, eventually
from tests.upgrade.graced import counting
from tests.upgrade.release import install


def test_the_release_takes_its_windows_back_after_a_longer_grace(kafka, unique, tmp_path):
    release, start = install(), (int(time.time()) // 60 - 10) * 60_000
    environ = {"TEST_GROUP": unique, "ASYNCSTREAMS_BROKERS": kafka, "ASYNCSTREAMS_STATE_DIR": str(tmp_path)}

    def send(*seconds):
        producer = outsider.producer()
        for second in seconds:
            producer.produce(f"{unique}-in", "1", "ada", timestamp=start + 1000 * second)
        assert producer.flush(60) == 0

    def finals():
        eventually(lambda: outsider.is_settled(f"{unique}-out"))
        return [json.loads(record.value()) for record in outsider.read(f"{unique}-out")]

    with closing(Outsider(kafka)) as outsider:
        outsider.create(f"{unique}-in")
        send(1, 21, 22)
        release.run("asyncstreams", "run", "tests.upgrade.graced:topology", environ=environ)
        assert finals() == [[0, 1]]

        send(2, 45, 23)  # The first is for a window that the release has closed.
        asyncio.run(counting(unique, grace=30).run(brokers=kafka, state_dir=tmp_path))
        assert finals() == [[0, 1]]

        send(55)
        release.run("asyncstreams", "run", "tests.upgrade.graced:topology", environ=environ)
        assert finals() == [[0, 1], [20, 3], [40, 1]]
