"""Clocks, proxies and operating systems that are not as on the developer's machine."""

import configparser
from concurrent.futures import process as process_pools
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from calls import table
from fedshot.errors import FedshotError
from fedshot.system import children
from fedshot.system.pool import open_pool
from fedshot_server import ServerCredentials, make_credentials
from fedshot_worker import Endpoint, Fleet, processes, send
from harness import free_port


def redate(folder, start, end):
    """Signs the aggregator's certificate again, for another span of time."""
    old = x509.load_pem_x509_certificate((folder / "server.pem").read_bytes())
    builder = x509.CertificateBuilder(
        old.issuer, old.subject, old.public_key(), old.serial_number, extensions=list(old.extensions)
    )
    now, key = datetime.now(UTC), serialization.load_pem_private_key((folder / "ca.key").read_bytes(), None)
    new = builder.not_valid_before(now + start).not_valid_after(now + end).sign(key, hashes.SHA256())
    (folder / "server.pem").write_bytes(new.public_bytes(serialization.Encoding.PEM))


@pytest.fixture
def secured(aggregator, tmp_path):
    """secured(start, end, **options) serves with a certificate for that span, and gives an endpoint."""

    def secured(start, end, **options):
        make_credentials(tmp_path)
        redate(tmp_path, start, end)
        address = aggregator(credentials=ServerCredentials.from_folder(tmp_path)).address
        tokens = (tmp_path / "relay.token").read_text().split()
        return Endpoint(address, **{"ca": tmp_path / "ca.pem", "tokens": tokens} | options)

    return secured


def test_a_worker_whose_clock_is_behind_tries_until_it_has_caught_up(secured):
    assert send(table(4), "a", secured(timedelta(seconds=3), timedelta(days=1))).counted == 1


@pytest.mark.parametrize(("days", "problem"), [(1, "is not yet valid"), (-2, "has expired")])
def test_a_clock_that_stays_wrong_is_named(secured, days, problem):
    with pytest.raises(FedshotError, match=f"{problem} by this machine's clock"):
        send(table(4), "a", secured(timedelta(days), timedelta(days + 1), timeout=0.2))


def test_a_wrong_authority_or_name_is_final(secured, tmp_path):
    make_credentials(tmp_path / "other")
    for days, wrong in [(1, {"ca": tmp_path / "other/ca.pem"}), (-1, {"server_name": "elsewhere.test"})]:
        with pytest.raises(FedshotError, match="not trusted"):
            send(table(4), "a", secured(timedelta(days), timedelta(2), **wrong))


def test_the_workers_unit_waits_for_the_time_and_restarts():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(Path(__file__).parents[2] / "deploy/systemd/fedshot-worker.service")
    assert "time-sync.target" in set(unit["Unit"]["Wants"].split()) & set(unit["Unit"]["After"].split())
    assert unit["Service"]["Restart"] == "on-failure"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "LOCALHOST", "0.0.0.0", "[::ffff:127.0.0.1]"])
def test_calls_to_this_machine_ignore_proxies(secured, monkeypatch, host):
    endpoint = secured(timedelta(-1), timedelta(1))
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    address = f"{host}:{endpoint.address.rpartition(':')[2]}"
    assert send(table(4), "a", Endpoint(address, endpoint.ca, endpoint.tokens, "localhost", 1)).counted == 1


@pytest.fixture
def on_windows(monkeypatch):
    """For the modules that limit a number of processes there."""
    windows = SimpleNamespace(platform="win32")
    monkeypatch.setattr(process_pools, "sys", windows)
    monkeypatch.setattr(children, "sys", windows, raising=False)


def test_a_pool_on_windows_has_no_more_processes_than_it_can_wait_for(on_windows):
    with open_pool(64) as pool:
        assert (pool.size, list(pool.run([int]))) == (61, [0])


def test_a_fleet_on_windows_has_no_more_processes_than_it_can_wait_for(on_windows, aggregator, monkeypatch):
    monkeypatch.setattr(children, "MOST_ON_WINDOWS", 2, raising=False)  # 61 would take a minute to start
    waited_for, wait = [], processes.wait
    monkeypatch.setattr(processes, "wait", lambda pipes: waited_for.append(len(pipes)) or wait(pipes))
    assert Fleet(table(6), aggregator().address).send(processes=3).counted == 6
    assert max(waited_for) == 2
