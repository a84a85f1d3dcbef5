import shutil
import subprocess
import sys

import pytest

from benchmarks.loopback import UNSHARE
from tests.helpers import ROOT


@pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode,
    reason="needs a network namespace to keep Ray in",
)
def test_ray_cases_pass_in_a_loopback_only_namespace():
    pytest_command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/distributed/ray_cases.py"]
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.loopback", *pytest_command], cwd=ROOT, capture_output=True, text=True, timeout=540
    )
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr
