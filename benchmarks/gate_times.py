"""What the pytest plugin costs a run that does not use it, and the times of a cold gate."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from common import hardware, stopwatch

GATE = Path(__file__).parents[1] / "tests/test_real_model.py"
PYTEST = [sys.executable, "-m", "pytest", "-q"]


def seconds(command, folder, **variables):
    with stopwatch() as watch:
        subprocess.run(
            command, cwd=folder, check=True, capture_output=True, env=os.environ | variables
        )
    return watch.seconds


def main(folder):
    print(hardware())
    (folder / "test_plain.py").write_text("def test_plain():\n    assert True\n")
    plain = [*PYTEST, "test_plain.py"]
    pairs = [
        (seconds(plain, folder), seconds([*plain, "-p", "no:kecal"], folder)) for _ in range(21)
    ]
    print(f"The plugin adds {median(on - off for on, off in pairs) * 1000:.0f} ms")

    (folder / GATE.name).write_text(GATE.read_text())
    gate = [*PYTEST, GATE.name, "--basetemp", "runs"]
    seconds([*gate, "--kecal-update"], folder)
    print(f"A gate on 16 demo facts takes {seconds(gate, folder):.1f} s")

    check = [Path(sys.executable).with_name("kecal"), "check", "runs/kecal", "--baseline", "b.json"]
    seconds([*check, "--update"], folder)
    print(f"kecal check takes {median(seconds(check, folder) for _ in range(5)):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
