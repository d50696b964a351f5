"""Outboxes and signal files that are damaged, or that an earlier release wrote."""

import gzip
import sqlite3
from contextlib import closing

import pytest

from calls import FIXTURES, PLAN, PLAN_FILE, drafted, table
from fedshot.errors import FedshotError, InputError
from fedshot.protocol.plan import Plan
from fedshot_worker import Fleet, Signal, encode, relay
from harness import error_line, run

OLD = FIXTURES / "outbox-v1"


def cuts(content):
    return [content[:length] for length in {0, 1, len(content) - 1, *range(0, len(content), 512)}]


def flips(content):
    """One bit of every byte but those in SQLite's empty space."""
    for place, byte in enumerate(content):
        if any(content[max(0, place - 2) : place + 3]):
            yield content[:place] + bytes([byte ^ 1 << place % 8]) + content[place + 1 :]


@pytest.fixture
def old_outbox(own_outbox):
    [packed] = OLD.glob("*.db.gz")
    own_outbox.mkdir(parents=True)
    (own_outbox / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    return own_outbox / packed.stem


def test_a_cut_outbox_is_refused(own_outbox, rows_file, tmp_path):
    command = ["encode", rows_file, "--plan", PLAN_FILE, "--id", "a", "-o", tmp_path / "signal"]
    run(*command)
    [file] = own_outbox.iterdir()
    for cut in cuts(file.read_bytes()):
        file.write_bytes(cut)
        with pytest.raises(FedshotError, match="is damaged"):
            encode(rows_file, "a", PLAN)
    assert str(file) in error_line(*command, status=1)


def test_no_flipped_bit_in_an_outbox_gives_a_broken_signal_or_a_second_one(own_outbox):
    plan, rows = drafted(table(1000), method="average", epsilon=20), table(4)
    signals = [encode(rows, worker, plan) for worker in "abc"]
    [file] = own_outbox.iterdir()
    fleet, refused = Fleet(rows, worker="b", plan=plan), 0
    for flipped in flips(file.read_bytes()):
        file.write_bytes(flipped)
        try:
            assert fleet.signal()[0] == signals[1]
        except FedshotError:
            refused += 1
        assert file.read_bytes() == flipped
    assert refused > 100


def test_a_signal_that_has_vanished_from_an_outbox_is_missed(own_outbox):
    for worker in "ab":
        encode(table(4), worker, PLAN)
    [file] = own_outbox.iterdir()
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute("DELETE FROM entries_v2 WHERE number = 2")
    with pytest.raises(FedshotError, match="is damaged"):
        encode(table(4), "b", PLAN)


def test_a_released_outbox_sends_what_it_saved(aggregator, old_outbox):
    plan = Plan.from_file(OLD / "plan.json")
    address, bits = aggregator(plan).address, len(encode(OLD / "rows.csv", "site", plan).payload)
    lines = [line.split(",") for line in (OLD / "payloads.csv").read_text().split()]
    sent = [Signal.from_packed(plan.fingerprint, id, bytes.fromhex(digits), bits) for id, digits in lines]
    assert relay(sent, address).counted == 12
    for _ in range(2):
        assert Fleet(OLD / "rows.csv", address).send().already_counted == 12
    assert encode(OLD / "rows.csv", "site", plan) == Signal.from_bytes((OLD / "site.signal").read_bytes())
    with pytest.raises(InputError, match="have changed"):
        encode(OLD / "rows.csv", "w0", plan)
    assert list(old_outbox.parent.iterdir()) == [old_outbox]


def test_a_cut_released_outbox_is_refused(old_outbox):
    for cut in cuts(old_outbox.read_bytes()):
        old_outbox.write_bytes(cut)
        with pytest.raises(FedshotError, match="is damaged"):
            encode(OLD / "rows.csv", "site", OLD / "plan.json")


def test_no_cut_or_flipped_bit_in_a_signal_file_is_read():
    content = encode(table(4), "worker-1", PLAN).to_bytes()
    number = int.from_bytes(content)
    flipped = [(number ^ 1 << bit).to_bytes(len(content)) for bit in range(8 * len(content))]
    for damaged in [*flipped, *(content[:length] for length in range(len(content)))]:
        with pytest.raises(InputError):
            Signal.from_bytes(damaged)
