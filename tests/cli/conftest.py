import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.daily import Operator
from tests.cli.driving import Shell
from tests.support.outsider import Outsider


@pytest.fixture(scope="session")
def zygote():
    command = [sys.executable, "-P", Path(__file__).with_name("zygote.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process


@pytest.fixture
def shell(tmp_path, zygote):
    yield (shell := Shell(tmp_path, zygote))
    shell.close()


@pytest.fixture
def outsider(kafka):
    yield (outsider := Outsider(kafka))
    outsider.close()


@pytest.fixture
def operator(shell, outsider, unique):
    return Operator(shell, outsider, unique)
