"""The release reads watermarks only from the log, and the present code puts them there only for it."""

import time
from contextlib import ExitStack, closing

import pytest

from tests.support.outsider import Outsider, eventually
from tests.support.processes import WorkerProcess
from tests.upgrade.release import PRESENT, install

PAGES = 8  # Too few records for watermarks in the log, and enough to reach every partition.


@pytest.mark.slow
def test_windows_close_exactly_in_a_group_of_both_releases(kafka, unique, tmp_path):
    with ExitStack() as stack:
        outsider = stack.enter_context(closing(Outsider(kafka)))
        outsider.create(f"{unique}-in", 4)
        start = int(time.time() - 60) * 1000

        def run(version, members):
            environ = version.environ | {"TEST_GROUP": unique}
            settings = {"brokers": kafka, "state_dir": tmp_path / version.name, "commit_interval": 0.2}
            log = tmp_path / f"{version.name}.log"
            worker = WorkerProcess("tests.upgrade.regrouped:topology", log, environ, **settings)
            stack.callback(worker.kill)
            eventually(lambda: len(found := outsider.assignments(unique)) == members and all(found))
            return worker

        def close_a_window(second, partition):
            """Each second's first record closes the one before, from a partition that has had none of it."""
            outsider.send(f"{unique}-in", [("key", str(start + 1000 * second + n)) for n in range(PAGES)], partition)
            eventually(lambda: len(outsider.read(f"{unique}-out")) == PAGES * second)

        run(PRESENT, 1)
        close_a_window(0, 0)
        release = run(install(), 2)
        for second in range(1, 5):
            close_a_window(second, second % 4)
        assert release.stop() == 0
        close_a_window(5, 1)
        assert {record.value() for record in outsider.read(f"{unique}-out")} == {b"1"}
        assert outsider.read(f"{unique}-late") == []
