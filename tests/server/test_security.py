"""TLS, tokens and roles."""

import shutil
import stat
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509

from calls import PLAN, PLAN_FILE, Recorder, make_signals, table
from fedshot.errors import FedshotError, InputError
from fedshot_server import ServerCredentials, TokenKey, make_credentials
from fedshot_worker import Client, Endpoint, Fleet, send
from harness import error_line, run, run_json


@pytest.fixture
def folder(tmp_path):
    make_credentials(tmp_path / "secrets", hosts=["aggregator.test"], fleet="12345", workers=["a", "b"])
    return tmp_path / "secrets"


@pytest.fixture
def secured(aggregator, folder):
    """secured(name) is the endpoint of an aggregator with credentials, for the holder of that token file."""
    address = aggregator(credentials=ServerCredentials.from_folder(folder)).address

    def secured(name=None, **changes):
        tokens = (folder / f"{name}.token").read_text().split() if name else []
        return Endpoint(
            **{"address": address, "ca": folder / "ca.pem", "tokens": tokens, "timeout": 0.2} | changes
        )

    return secured


def counted(secured):
    with Client(secured("operator")) as client:
        return client.status().workers


def test_listening_off_loopback_needs_credentials_and_says_how_to_get_them(aggregator):
    for listen in ("0.0.0.0:0", "[::]:0"):
        with pytest.raises(InputError, match="fedshot credentials"):
            aggregator(listen=listen)
    assert Endpoint("aggregator.test:1").uses_tls
    assert not Endpoint("[::1]:1").uses_tls


def test_the_commands_work_with_secrets_from_files_and_the_environment(serve, tmp_path, rows_file):
    folder = tmp_path / "made"
    run("credentials", folder, "--workers", 6, "--worker", "a/b")
    private = [file for file in folder.iterdir() if file.suffix != ".pem"]
    assert {stat.S_IMODE(file.stat().st_mode) for file in private} == {0o600}
    secrets = {file.name: file.read_text() for file in private}

    own = ["--cert", folder / "server.pem", "--key", folder / "server.key"]
    served = serve(PLAN_FILE, *own, env={"FEDSHOT_TOKEN_KEY": secrets["token.key"]})
    env = {"FEDSHOT_SERVER": served.address, "FEDSHOT_CA": str(folder / "ca.pem")}
    run("send", rows_file, "--id", "a/b", env=env | {"FEDSHOT_TOKEN": secrets["worker-a%2Fb.token"]})
    run("fleet", rows_file, "--token-file", folder / "fleet.token", env=env)
    run("health", env=env)
    refused = error_line("close", "--token-file", folder / "relay.token", env=env, status=1)
    assert "operator" in refused
    assert run_json("close", "--force", "--token-file", folder / "operator.token", env=env)["workers"] == 7
    assert "not trusted" in error_line(
        "status", "--server", served.address, "--token-file", folder / "operator.token", status=1
    )
    assert served.stop() == 0
    for secret in "".join(secrets.values()).splitlines():
        assert secret.rpartition(".")[2] not in served.log + refused


def test_a_missing_wrong_or_borrowed_token_is_refused(secured, folder):
    own = (folder / "worker-a.token").read_text().strip()
    cases = [
        (secured(), "UNAUTHENTICATED.*needs a token"),
        (secured(tokens=[TokenKey(b"k" * 32).issue("worker", "a")]), "UNAUTHENTICATED"),
        (secured(tokens=["relay.." + own.rpartition(".")[2]]), "UNAUTHENTICATED"),
        (secured("worker-b"), "PERMISSION_DENIED.*another worker"),
        (secured("operator"), "PERMISSION_DENIED"),
    ]
    for endpoint, reason in cases:
        with pytest.raises(FedshotError, match=reason):
            send(table(4), "a", endpoint, plan=PLAN)
    assert counted(secured) == 0
    assert send(table(4), "a", secured("worker-a")).counted == 1


@pytest.mark.parametrize(
    ("holder", "allowed"),
    [
        ("worker-a", {"plan"}),
        ("relay", {"plan", "batch"}),
        ("operator", {"plan", "status", "result", "withdraw", "close"}),
        (None, set()),
    ],
)
def test_each_role_has_its_own_calls(secured, holder, allowed):
    send(table(4), "a", secured("worker-a"))
    with Client(secured(holder)) as client:
        calls = {
            "plan": client.plan,
            "batch": lambda: client.submit_batch(make_signals(PLAN, [b"a"])),
            "status": client.status,
            "result": client.result,
            "withdraw": lambda: client.withdraw("a"),
            "close": lambda: client.close_study(force=True),
        }
        for name, call in calls.items():
            if name in allowed:
                call()
            else:
                with pytest.raises(FedshotError, match="PERMISSION_DENIED" if holder else "UNAUTHENTICATED"):
                    call()


def test_a_fleet_needs_a_token_for_each_id_or_a_relays(secured):
    with pytest.raises(InputError, match="no token for worker '6'"):
        Fleet(table(6), secured("fleet")).send()
    assert counted(secured) == 0
    assert Fleet(table(5), secured("fleet")).send().counted == 5


def test_an_untrusted_certificate_is_refused(secured, tmp_path):
    make_credentials(tmp_path / "other")
    for changes in ({"ca": tmp_path / "other/ca.pem"}, {"ca": None}, {"server_name": "elsewhere.test"}):
        with pytest.raises(FedshotError, match="not trusted"):
            send(table(4), "a", secured("worker-a", **changes))
    with pytest.raises(FedshotError, match="if it uses TLS"):
        send(table(4), "a", secured(ca=None))
    assert counted(secured) == 0
    assert send(table(4), "a", secured("worker-a", server_name="aggregator.test")).counted == 1


def test_a_token_never_travels_in_the_clear(aggregator, folder):
    token = (folder / "worker-a.token").read_text().strip()
    with Recorder(aggregator().address) as recorder, pytest.raises(FedshotError):
        send(table(4), "a", Endpoint(recorder.address, tokens=[token], timeout=0.2))
    assert recorder.uplinks
    assert all(uplink.startswith(b"\x16\x03") for uplink in recorder.uplinks if uplink)  # TLS handshakes


def test_a_second_run_keeps_what_was_handed_out(aggregator, folder, tmp_path):
    before = shutil.copytree(folder, tmp_path / "before")
    make_credentials(folder, hosts=["new.test"], fleet="56")
    assert len((folder / "fleet.token").read_text().split()) == 6
    address = aggregator(credentials=ServerCredentials.from_folder(folder)).address
    tokens = (before / "fleet.token").read_text().split()
    for worker, name in [("1", "aggregator.test"), ("2", "new.test")]:
        assert send(table(4), worker, Endpoint(address, before / "ca.pem", tokens, name)).counted == 1


def test_the_certificate_is_within_apples_limit(folder):
    certificate = x509.load_pem_x509_certificate((folder / "server.pem").read_bytes())
    both_ends_included = (
        certificate.not_valid_after_utc - certificate.not_valid_before_utc + timedelta(seconds=1)
    )
    assert both_ends_included == timedelta(days=825)
    assert certificate.not_valid_before_utc < datetime.now(UTC) - timedelta(hours=23)


def test_bad_credentials_are_named(aggregator, folder):
    key = TokenKey.read(folder / "token.key")
    with pytest.raises(InputError, match="not a PEM certificate and its key"):
        aggregator(credentials=ServerCredentials(folder / "server.pem", folder / "ca.key", key))
    with pytest.raises(InputError, match="at least 32"):
        TokenKey(b"short")
    with pytest.raises(InputError, match="without a port"):
        make_credentials(folder, hosts=["aggregator.test:50051"])
    (folder / "ca.key").unlink()
    with pytest.raises(InputError, match="use another folder"):
        make_credentials(folder)
