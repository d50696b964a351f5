"""The examples, and the commands and code in the manual, run as written."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from fedshot import Study
from fedshot_cli.main import COMMANDS
from harness import FLIGHTS, free_port

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SET_UP = re.compile(r"^(make|pip|git|cd|docker|source|\.) .*$", re.MULTILINE)


def execute(command, folder):
    """Returns the output. Whatever the command left in the background is ended."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    log = folder / "output.log"
    with log.open("wb") as output:
        options = {"cwd": folder, "env": os.environ | {"PATH": path}, "start_new_session": True}
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options)
    try:
        status = process.wait(timeout=240)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert status == 0, log.read_text()
    return log.read_text()


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", "docs/rounds.md", "docs/python-api.md"])
def test_the_code_on_a_page_runs(tmp_path, monkeypatch, page):
    """Its shell blocks are one script, and its Python blocks another, in a folder with flights.csv."""
    port = str(free_port())
    monkeypatch.setenv("FEDSHOT_LISTEN", f"127.0.0.1:{port}")
    monkeypatch.setenv("FEDSHOT_SERVER", f"127.0.0.1:{port}")
    shutil.copy(FLIGHTS, tmp_path)
    shutil.copytree(FLIGHTS.parent, tmp_path / "common/fedshot/data")

    blocks = BLOCK.findall((ROOT / page).read_text(encoding="utf-8").replace("50051", port))
    shell, python = (
        "".join(code for language, code in blocks if language == own) for own in ("sh", "python")
    )
    output = execute(["bash", "-euo", "pipefail", "-c", SET_UP.sub("", shell)], tmp_path)
    output += execute([sys.executable, "-W", "error::UserWarning", "-c", python], tmp_path)
    assert output
    assert "UNRELIABLE" not in output


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("sensor_fleet", {"temperature": -0.08, "messages": 0.1}),
        ("few_sites", {"hour": 0.05, "C(origin)[T.JFK]": -0.75}),
        ("custom_loss", {"age": 0.1, "outdoors": 0.4}),
    ],
)
def test_an_example_finds_its_coefficients(tmp_path, example, expected):
    output = execute([sys.executable, ROOT / "examples" / f"{example}.py"], tmp_path)
    assert "Verdict: reliable" in output
    for term, value in expected.items():
        estimate = re.search(rf"^{re.escape(term)} +(\S+)", output, re.MULTILINE)[1]
        assert float(estimate) == pytest.approx(value, rel=0.1)


def test_the_reference_has_every_key_and_command():
    keys, commands = (
        (ROOT / "docs" / page).read_text("utf-8") for page in ("study-file.md", "command-line.md")
    )
    assert [key for key in Study.__struct_fields__ if f"`{key}`" not in keys] == []
    names = [command.__name__ for command in COMMANDS]
    assert [name for name in names if not re.search(rf"`{name}\b", commands)] == []
