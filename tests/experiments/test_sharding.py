import subprocess
import sys

import pytest
from helpers import ROOT


@pytest.mark.slow
def test_four_and_eight_devices_give_one_devices_results_with_less_work_and_memory():
    command = [sys.executable, "-m", "experiments.sharding"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    rows = [line.split() for line in printed.splitlines()[1:]]
    assert len(rows) == 10
    for _, tasks, _, weights, work, memory, difference in rows:
        devices = int(tasks) * int(weights)
        assert float(work) < 1.3 / devices
        assert float(memory) < 2.5 / devices
        assert float(difference) < 1e-4
