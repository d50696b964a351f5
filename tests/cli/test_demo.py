import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import run_json

ROOT = Path(__file__).parents[2]


def largest_gap(result):
    """In minutes, between the fitted line and the pooled one, at 500 and 2,000 miles."""
    assert (result["method"], result["workers"], result["bits"]) == ("mre-c", 8757, 96)
    assert result["max_payload_bits"] <= 96
    intercept, slope = (
        result["estimate"][name] - result["pooled"][name] for name in ("Intercept", "distance")
    )
    return max(abs(intercept + slope * miles) for miles in (500, 2000))


def test_the_demo_fits_the_flights():
    assert largest_gap(run_json("demo", "--seed", 1, "--processes", 2)) < 10


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_when_installed_outside_the_checkout(tmp_path, source):
    def call(*command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.check_output(command, cwd=tmp_path, env=environment)

    if source == "wheel":
        call(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        [package] = (tmp_path / "dist").glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    call(sys.executable, "-m", "venv", "--without-pip", "venv")
    install = ["install", "--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt", package]
    call(sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python", *install)
    assert largest_gap(json.loads(call(tmp_path / "venv/bin/fedshot", "demo", "--json"))) < 10
