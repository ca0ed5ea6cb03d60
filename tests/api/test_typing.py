import subprocess
import sys
from pathlib import Path


def test_types_flow_end_to_end():
    program = Path(__file__).with_name("typed_program.py")
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", program], cwd=program.parents[2], capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stdout
