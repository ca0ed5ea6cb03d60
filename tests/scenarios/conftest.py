from contextlib import closing

import pytest

from tests.scenarios.rig import Rig


@pytest.fixture
def rig(kafka, unique, tmp_path):
    with closing(Rig(kafka, unique, tmp_path)) as rig:
        yield rig
