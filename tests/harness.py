"""Real `fedshot` processes and a real PostgreSQL server, on loopback."""

import json
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

import pytest

FEDSHOT = [sys.executable, "-m", "fedshot_cli"]
SHARED = Path(__file__).parents[2] / "shared"
FLIGHTS = Path(str(files("fedshot") / "data" / "flights.csv"))


def start(*arguments, env=None, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    return subprocess.Popen([*FEDSHOT, *map(str, arguments)], env=os.environ | (env or {}), **options)


def run(*arguments, status=0, env=None, stdin=""):
    """Run a command to its end, and check its exit status."""
    command, environment = [*FEDSHOT, *map(str, arguments)], os.environ | (env or {})
    done = subprocess.run(command, env=environment, input=stdin, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stderr
    return done


def run_json(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def error_line(*arguments, status, **options):
    """The one line with which a command fails."""
    [line] = run(*arguments, status=status, **options).stderr.splitlines()
    assert line.startswith("fedshot: ")
    return line


def free_port():
    """From below the ephemeral range, so that no outgoing connection takes it while its server is down."""
    while True:
        port = random.SystemRandom().randrange(15_000, 32_000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


def unavailable(reason):
    """Skip a test that needs a missing program or table, except in CI, which has them all."""
    (pytest.fail if os.environ.get("FEDSHOT_REQUIRE_TOOLS") else pytest.skip)(reason)


def shared(name):
    """A folder of public tables that are not shipped with fedshot."""
    if not (SHARED / name).is_dir():
        unavailable(f"the tables in ../shared/{name} are absent")
    return SHARED / name


class Served:
    """A `fedshot serve` process. It can be killed and started again, on the same port and state."""

    def __init__(self, study, state, *options, env=None, **process_options):
        self.address, self.state = f"127.0.0.1:{free_port()}", state
        self._arguments = ["serve", study, "--state", state, "--listen", self.address, *options]
        self._options = {"env": env, "start_new_session": True, **process_options}
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.process = None

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()

    def start(self):
        starts = self._starts()
        self.process = start(*self._arguments, stderr=self._log, **self._options)
        wait_for(lambda: self._starts() > starts or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        return self

    def _starts(self):
        return len(re.findall(r"event\W+serving", self.log))

    def kill(self):
        """kill -9, of its whole process group."""
        if self.process is not None and self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.communicate()

    def stop(self):
        """SIGTERM. Returns the exit status."""
        self.process.terminate()
        self.process.communicate(timeout=60)
        return self.process.returncode


def _own_folder(name):
    """A temporary folder, and the start of a command that runs as its owner."""
    folder = Path(tempfile.mkdtemp(prefix=f"fedshot-{name}-"))
    if os.geteuid() != 0:
        return folder, []
    # Database servers refuse to run as root. Popen's `user` would fork, which can crash while gRPC is in use.
    shutil.chown(folder, "nobody")
    return folder, ["setpriv", "--reuid=nobody", "--regid=65534", "--clear-groups"]


def postgres_program(name):
    folders = [*sorted(Path("/usr/lib/postgresql").glob("*/bin")), os.environ["PATH"], "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(map(str, folders))) or unavailable(
        f"{name} is not installed"
    )


class Postgres:
    def __init__(self, standby_of=None):
        self._pg_ctl, self.port, self._databases = postgres_program("pg_ctl"), free_port(), 0
        self.folder, self._as_user = _own_folder("postgres")
        if standby_of is None:
            self._control(
                "init", "-o", "--username=fedshot --auth=trust --no-sync --no-locale --encoding=UTF8"
            )
        else:
            copy = f"-h 127.0.0.1 -p {standby_of.port} -U fedshot -D data -R --no-sync --checkpoint=fast"
            command = [*self._as_user, postgres_program("pg_basebackup"), *copy.split()]
            subprocess.run(command, cwd=self.folder, check=True)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -c unix_socket_directories="
        self._control("start", "-l", self.folder / "log", "-o", options)

    def crash(self):
        self._control("stop", "-m", "immediate")

    def remove(self):
        self.crash()
        shutil.rmtree(self.folder)

    def new_database(self):
        import psycopg

        self._databases += 1
        server = f"postgresql://fedshot@127.0.0.1:{self.port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE study{self._databases}")
        return f"{server}/study{self._databases}"

    def _control(self, *arguments):
        command = [*self._as_user, self._pg_ctl, "-D", self.folder / "data", "--wait", "--silent", *arguments]
        subprocess.run(command, cwd=self.folder, check=True)


@contextmanager
def pgbouncer(postgres):
    """Yields the port of a pooler in transaction mode, which hands out its sessions in turn."""
    program, port = postgres_program("pgbouncer"), free_port()
    folder, as_user = _own_folder("pgbouncer")
    (folder / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=fedshot\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
        "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
    )

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([*as_user, program, "--quiet", "pgbouncer.ini"], cwd=folder) as process:
        try:
            wait_for(listens)
            yield port
        finally:
            process.kill()
            shutil.rmtree(folder)
