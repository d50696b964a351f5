"""Signal files and radio frames on their way through a relay."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from calls import PLAN, PLAN_FILE, drafted, edited, exact_plan, make_signals, plan_file, plan_with, table
from fedshot.errors import FedshotError
from fedshot.study.file import write_study
from fedshot_worker import Client, Endpoint, Signal, encode, read_frames, relay_frames, send
from fedshot_worker.single import within_budget
from harness import error_line, free_port, run, run_json, start, wait_for


def lines_of(first, stop, plan=PLAN):
    ids = [f"device-{number}".encode() for number in range(first, stop)]
    signals = within_budget(make_signals(plan, ids), plan.bits)
    return "".join(f"{signal.worker},{signal.frame.hex()}\n" for signal in signals)


def counted(address):
    with Client(address) as client:
        return client.status().workers


@pytest.fixture
def piped_relay():
    """Starts `relay --frames` on an open pipe."""
    started = []

    def piped_relay(address, *options):
        command = ["relay", "--frames", PLAN_FILE, "-", "--server", address, "--json", *options]
        started.append(start(*command, stdin=subprocess.PIPE))
        return started[-1]

    yield piped_relay
    for process in started:
        with process:
            process.kill()


def feed(process, lines):
    """Returns once the relay has taken the lines in, which it shows by naming a bad one that follows them."""
    process.stdin.write(f"{lines}bad\n")
    process.stdin.flush()
    assert any("UNREADABLE" in line for line in process.stderr)


def test_signals_travel_as_files_and_frames(aggregator, rows_file, tmp_path):
    write_study(drafted(table(100), method="average").study, tmp_path / "study.toml")
    plan, folder = tmp_path / "plan.json", tmp_path / "signals"
    run("plan", tmp_path / "study.toml", "-o", plan)
    served = aggregator(tmp_path / "study.toml")
    run("encode", rows_file, "--plan", plan, "--id", "a", "-o", folder / "a")
    run("encode", rows_file, "--plan", plan, "--id", "b,c", "-o", tmp_path / "frame", "--raw")
    (folder / "damaged").write_bytes((folder / "a").read_bytes()[:-3])
    (folder / "other-plan").write_bytes(encode(table(4), "d", PLAN_FILE).to_bytes())
    receipt = run_json("relay", folder, "--server", served.address, status=1)
    assert receipt["counted"] == 1
    assert [refusal["outcome"] for refusal in receipt["refusals"]] == ["UNREADABLE", "UNKNOWN_PLAN"]

    frame = (tmp_path / "frame").read_bytes()
    lines = f"e,{frame.hex()}00\n b,c , {frame.hex()}\r\n\nf,not hex\n,{frame.hex()}\n"
    receipt = run_json("relay", "--frames", plan, "-", "--server", served.address, stdin=lines, status=1)
    assert receipt["counted"] == 1
    assert [refusal["outcome"] for refusal in receipt["refusals"]] == ["WRONG_LENGTH", "UNREADABLE", "BAD_ID"]
    assert send(rows_file, "b,c", served.address).already_counted == 1


def test_a_frame_can_be_written_into_a_pipe(rows_file, tmp_path):
    os.mkfifo(radio := tmp_path / "radio")
    with os.fdopen(os.open(radio, os.O_RDONLY | os.O_NONBLOCK), "rb") as link:
        sizes = run_json("encode", rows_file, "--plan", PLAN_FILE, "--id", "a", "--raw", "-o", radio)
        assert link.read() == encode(rows_file, "a", PLAN).frame
    assert (sizes["max_payload_bits"], sizes["check_bits"], sizes["bytes"]) == (27, 16, 6)


def test_frames_of_last_weeks_plan_are_not_counted(aggregator, tmp_path):
    (tmp_path / "frames").write_text(lines_of(0, 90) + lines_of(90, 100, plan_with(seed=1)))
    receipt = run_json(
        "relay", "--frames", PLAN_FILE, tmp_path / "frames", "--server", aggregator().address, status=1
    )
    assert receipt["counted"] == 90
    assert [refusal["outcome"] for refusal in receipt["refusals"]] == ["BAD_CHECK"] * 10


def test_a_frame_under_another_id_or_with_a_flipped_bit_is_refused():
    signal = encode(table(4), "a", PLAN)
    flipped = [(int.from_bytes(signal.frame) ^ 1 << bit).to_bytes(6) for bit in range(48)]
    lines = [f"b,{signal.frame.hex()}", *(f"a,{frame.hex()}" for frame in flipped)]
    assert {refusal.outcome for refusal in read_frames(map(str.encode, lines), PLAN)} == {"BAD_CHECK"}
    assert Signal.from_frame(PLAN.fingerprint, "a", signal.frame, 27) == signal


def test_a_frame_without_a_check_is_refused_with_the_upgrade_step():
    [refusal] = read_frames([b"worker-1,64e39540"], PLAN)
    assert refusal.outcome == "NO_CHECK"
    assert "upgrade fedshot on the device" in refusal.reason


def test_frames_in_a_pipe_are_relayed_as_they_arrive(aggregator):
    address, (reading, writing) = aggregator().address, os.pipe()
    first, second, third = lines_of(0, 3).encode().splitlines(keepends=True)
    with ThreadPoolExecutor() as pool, os.fdopen(reading, "rb") as pipe:
        with os.fdopen(writing, "wb", buffering=0) as radio:
            relaying = pool.submit(relay_frames, pipe, PLAN, address)
            radio.write(first + second[:12])
            wait_for(lambda: counted(address) == 1)
            radio.write(second[12:] + b"c," + b"00" * 2_000_000 + b"\n" + third.strip())
        receipt = relaying.result()
    assert (receipt.counted, [refusal.source for refusal in receipt.refusals]) == (3, ["line 3"])


def test_a_relay_outlasts_its_timeout_and_keeps_reading(aggregator, piped_relay, own_outbox):
    address = f"127.0.0.1:{free_port()}"
    relay = piped_relay(address, "--timeout", 0)
    for first in range(0, 15_000, 5_000):  # each is more than a pipe holds
        feed(relay, lines_of(first, first + 5_000))
    [spool] = own_outbox.glob("*.db")
    assert b"device-7" in spool.read_bytes()
    assert (own_outbox.stat().st_mode & 0o777, spool.stat().st_mode & 0o777) == (0o700, 0o600)

    aggregator(listen=address)
    wait_for(lambda: counted(address) == 15_000)
    assert json.loads(relay.communicate()[0])["counted"] == 15_000
    assert list(own_outbox.iterdir()) == [spool]
    assert b"device" not in spool.read_bytes()


@pytest.mark.parametrize("next_input", ["-", os.devnull])
def test_a_relay_that_is_killed_loses_no_frame(aggregator, piped_relay, next_input):
    for first in (0, 100):
        relay = piped_relay(f"127.0.0.1:{free_port()}")
        feed(relay, lines_of(first, first + 100))
        relay.kill()
    assert (
        run_json("relay", "--frames", PLAN_FILE, next_input, "--server", aggregator().address)["counted"]
        == 200
    )


def test_frames_outlive_an_aggregator_that_is_away_or_is_the_wrong_one(aggregator):
    command = ["relay", "--frames", PLAN_FILE, "-", "--timeout", 0.2, "--server"]
    away = run(*command, f"127.0.0.1:{free_port()}", stdin=lines_of(0, 5), status=1)
    assert "the frames wait in" in away.stderr.splitlines()[-1]
    assert run_json(*command, aggregator(plan_with(seed=1)).address, status=1)["refused"] == 5
    assert run_json(*command, aggregator().address)["counted"] == 5


def test_a_relay_says_at_once_that_the_aggregator_is_away(piped_relay):
    relay = piped_relay(f"127.0.0.1:{free_port()}")
    print(lines_of(0, 1), file=relay.stdin, flush=True)
    assert relay.stderr.readline().startswith("cannot reach the aggregator")


def test_a_refused_call_ends_a_relay_whose_pipe_is_open(aggregator):
    reading, writing = os.pipe()
    wrong = Endpoint(aggregator().address, server_name="localhost")
    with os.fdopen(writing, "wb", buffering=0) as radio, os.fdopen(reading, "rb") as pipe:
        radio.write(lines_of(0, 5).encode())
        with pytest.raises(FedshotError, match=r"does not speak TLS.*the frames wait in"):
            relay_frames(pipe, PLAN, wrong)


def test_damage_in_a_spool_is_named_and_never_counted(aggregator, piped_relay, own_outbox):
    relay = piped_relay(f"127.0.0.1:{free_port()}")
    feed(relay, lines_of(0, 5))
    feed(relay, lines_of(5, 8))
    relay.kill()
    [spool] = own_outbox.glob("*.db")
    command, content = (
        ["relay", "--frames", PLAN_FILE, "-", "--server", aggregator().address],
        spool.read_bytes(),
    )
    spool.write_bytes(content[:-1])
    assert "is damaged" in error_line(*command, status=1)
    spool.write_bytes(content.replace(b"device-2", b"device-9"))
    receipt = run_json(*command, status=1)
    assert (receipt["counted"], [refusal["outcome"] for refusal in receipt["refusals"]]) == (3, ["DAMAGED"])


def test_frames_that_a_held_study_turns_away_wait_until_it_opens_again(aggregator, tmp_path):
    plan, state = exact_plan(close_after=2), tmp_path / "state.db"
    command = ["relay", "--frames", plan_file(tmp_path, plan), "-", "--server"]
    with aggregator(plan, state) as served:
        receipt = run_json(*command, served.address, stdin=lines_of(0, 50, plan), status=1)
        assert (receipt["counted"], receipt["refused"]) == (2, 48)
    with aggregator(edited(plan, close_after=100), state) as served:
        assert run_json(*command, served.address, stdin="")["counted"] == 48
