import os

import pytest

from tests.upgrade.release import COMMIT, is_in_history


@pytest.fixture(scope="session", autouse=True)
def history():
    if not is_in_history():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"This test needs the released commit {COMMIT}. Use a full clone, or run `git fetch --unshallow`.")
