"""Rows that change after their signal was saved, and tables whose row numbers collide."""

import re

import numpy as np
import pytest

from calls import PLAN, PLAN_FILE, Recorder, csv_file, drafted, table
from fedshot.api import plan_study
from fedshot.errors import FedshotError, InputError
from fedshot.study.draft import draft_study
from fedshot.table.transforms import TRANSFORMS
from fedshot_worker import Client, Consent, Endpoint, Fleet, encode, send
from harness import error_line, free_port, run, run_json

WAYS_ON = "have changed.*--if-changed keep.*--if-changed replace"


@pytest.fixture(scope="module")
def private_plan():
    return drafted(table(1000), method="average", epsilon=0.1)


def counted(address):
    with Client(address) as client:
        return client.status().workers


def close(address):
    with Client(address) as client:
        client.close_study(force=True)


def request_of(rows, plan=PLAN, **options):
    return encode(rows, "a", plan, **options).request.SerializeToString()


def test_encode_never_writes_old_bytes_for_new_rows_unasked(tmp_path):
    rows, file = csv_file(tmp_path / "rows.csv", table(6)), tmp_path / "signal"
    command = ["encode", rows, "--plan", PLAN_FILE, "--id", "a", "-o", file]
    run(*command)
    first = file.read_bytes()
    file.unlink()

    csv_file(rows, table(6, seed=1))
    assert "--if-changed replace" in error_line(*command, status=2)
    assert not file.exists()
    assert run_json(*command, "--if-changed", "keep")["stale"] == 1
    assert file.read_bytes() == first
    assert run_json(*command, env={"FEDSHOT_IF_CHANGED": "replace"})["replaced"] == 1
    assert file.read_bytes() == encode(rows, "a", PLAN, outbox=tmp_path / "new").to_bytes() != first


def test_no_call_sends_anything_for_changed_rows_unasked(aggregator):
    address, ids = aggregator().address, {"id": list("bcda")}
    encode(table(4), "a", PLAN)
    for call in [
        lambda: encode(table(9), "a", PLAN),
        lambda: send(table(9), "a", address, plan=PLAN),
        lambda: Fleet(table(4) | ids, address, worker_column="id", plan=PLAN).send(relay=True),
        lambda: Fleet(table(4) | ids, address, worker_column="id", plan=PLAN).send(processes=2),
    ]:
        with pytest.raises(InputError, match=WAYS_ON):
            call()
    assert counted(address) == 0
    with pytest.raises(InputError, match="did you mean 'replace'"):
        encode(table(9), "a", PLAN, if_changed="Replace")


def test_a_device_whose_rows_grow_can_send_what_it_saved(aggregator):
    with pytest.raises(FedshotError, match="cannot reach"):
        send(table(4), "a", Endpoint(f"127.0.0.1:{free_port()}", timeout=0), plan=PLAN)
    with Recorder(aggregator().address) as recorder:
        receipts = [send(table(n), "a", recorder.address, plan=PLAN, if_changed="keep") for n in (5, 6)]
    assert [(r.counted, r.already_counted, r.stale) for r in receipts] == [(1, 0, 1), (0, 1, 1)]
    assert list(recorder.messages()) == [request_of(table(4))] * 2


def test_a_refused_replacement_loses_nothing(aggregator):
    old, new, address = table(4), table(9), aggregator().address
    send(old, "a", address)
    with pytest.raises(FedshotError, match=r"CONFLICT.*fedshot withdraw"):
        send(new, "a", address, if_changed="replace")
    assert send(old, "a", address).already_counted == 1
    with pytest.raises(FedshotError, match="CONFLICT"):
        send(new, "a", address)  # the replacement is saved too, and need not be asked for again


def test_a_withdrawn_signal_comes_back_only_if_the_operator_allows_it(aggregator):
    address = aggregator().address
    send(table(4), "a", address)
    with Client(address) as operator:
        assert operator.withdraw("a").workers == 0
        with pytest.raises(FedshotError, match="this very signal was withdrawn"):
            send(table(4), "a", address)
        operator.withdraw("a", allow_same=True)
    assert send(table(4), "a", address).counted == 1


def test_a_site_is_withdrawn_and_replaced_with_one_new_signal(aggregator, tmp_path):
    plan = drafted(table(1000), method="average", epsilon=100)  # long enough never to repeat by chance
    address, rows = aggregator(plan).address, csv_file(tmp_path / "rows.csv", table(6))
    run("send", rows, "--id", "a", "--server", address)
    csv_file(rows, table(6, seed=1))
    with Recorder(address) as recorder:
        command = ["send", rows, "--id", "a", "--server", recorder.address]
        assert "spends epsilon 100 again" in error_line(*command, status=2)
        command += ["--if-changed", "replace"]
        assert "replacement refused" in error_line(*command, "--max-epsilon", 199, status=2)
        assert "CONFLICT" in run(*command, status=1).stderr
        run("withdraw", "a", "--server", address)
        assert run_json(*command, "--max-epsilon", 200)["counted"] == 1
    refused, accepted = filter(None, recorder.messages())
    assert refused == accepted == request_of(rows, plan)


def test_each_replacement_counts_against_the_owners_limit(private_plan):
    options = {"consent": Consent(max_epsilon=0.3), "if_changed": "replace"}
    requests = [request_of(table(4, seed), private_plan, **options) for seed in range(3)]
    with pytest.raises(InputError, match=r"4 signals would spend epsilon 0\.4"):
        request_of(table(4, 3), private_plan, **options)
    assert [request_of(table(4, seed), private_plan, **options) for seed in range(3)] == requests
    assert request_of(table(4, 3), private_plan, if_changed="keep") == requests[-1]


def test_a_closed_study_is_not_taken_to_have_counted_a_replacement(aggregator):
    address = aggregator().address
    send(table(4), "a", address)
    with pytest.raises(FedshotError, match="CONFLICT"):
        send(table(9), "a", address, if_changed="replace")
    close(address)
    with pytest.raises(FedshotError, match="CLOSED"):
        send(table(9), "a", address, if_changed="replace")


def test_a_retry_on_another_processor_sees_the_same_rows(monkeypatch):
    rows = table(50) | {"x": table(50)["x"] + 3}
    plan = plan_study(draft_study(rows, "y ~ log(x)", method="average"))
    first = encode(rows, "a", plan)
    monkeypatch.setitem(TRANSFORMS, "log", lambda x: np.nextafter(np.log(x), 9))
    assert encode(rows, "a", plan) == first


@pytest.mark.parametrize("method", ["average", "one-bit", "waves"])
@pytest.mark.parametrize("same_machine", [True, False])
def test_a_second_table_of_row_numbers_is_refused_and_then_counts_under_its_own_ids(
    aggregator, tmp_path, method, same_machine
):
    rows = table(1000)
    first, second = ({name: values[part] for name, values in rows.items()} for part in np.s_[:300, 300:])
    address = aggregator(drafted(rows, method=method, patience=0.1)).address
    Fleet(first, address).send(relay=True)
    outbox = None if same_machine else tmp_path / "elsewhere"
    for _ in range(2):
        with pytest.raises(FedshotError, match="--id-prefix"):
            Fleet(second, address, outbox=outbox).send(relay=True)
    assert counted(address) == 300
    assert Fleet(second, address, id_prefix="second", outbox=outbox).send(relay=True).counted == 700


def test_in_waves_a_large_table_meets_a_small_ones_row_numbers_at_once(aggregator, tmp_path):
    address = aggregator(drafted(table(1000), method="waves", patience=0.05)).address
    Fleet(table(3, seed=1), address).send(relay=True)
    with pytest.raises(FedshotError, match="with nothing counted"):
        Fleet(table(1000), address, outbox=tmp_path).send(relay=True)
    assert counted(address) == 3


@pytest.mark.parametrize("processes", [1, 2])
def test_rows_that_took_free_numbers_before_a_conflict_are_named(aggregator, tmp_path, processes):
    address, first, second = aggregator().address, table(300), table(300, seed=1)
    first["x"][[0, 1, 40]] = np.nan
    Fleet(first, address).send(relay=True)
    with pytest.raises(FedshotError, match=r"after 3 signal.*fedshot withdraw") as refusal:
        Fleet(second, address, outbox=tmp_path).send(processes=processes)
    [named] = re.findall(r"count twice \((.*)\)", str(refusal.value))
    assert sorted(named.split(", ")) == ["1", "2", "41"]
    with Client(address) as operator:
        for worker in named.split(", "):
            operator.withdraw(worker)
    Fleet(second, address, id_prefix="second", outbox=tmp_path).send(relay=True)
    assert counted(address) == 297 + 300


@pytest.mark.parametrize("outbox", ["same", "other"])
def test_after_closing_a_new_table_is_not_called_counted(aggregator, tmp_path, outbox):
    files = [csv_file(tmp_path / f"{seed}.csv", table(30 - seed, seed)) for seed in range(2)]
    address = aggregator().address
    first = ["fleet", files[0], "--server", address, "--outbox", tmp_path / "same"]
    run(*first)
    close(address)
    second = ["fleet", files[1], "--server", address, "--outbox", tmp_path / outbox]
    for _ in range(2):
        assert "already counted" not in error_line(*second, status=2 if outbox == "same" else 1)
    assert run_json(*first)["already_counted"] == 30


def test_the_same_table_is_a_retry_from_any_machine(aggregator, tmp_path):
    address = aggregator().address
    assert Fleet(table(300), address, part=(1, 3)).send().counted == 100
    again = Fleet(table(300), address, outbox=tmp_path / "elsewhere").send(relay=True)
    assert (again.counted, again.already_counted, again.refused) == (200, 100, 0)


def test_a_corrected_table_does_not_count_its_rows_twice(aggregator, tmp_path):
    address, rows = aggregator().address, table(301)
    Fleet({name: values[1:] for name, values in rows.items()}, address).send(relay=True)
    for outbox in (None, tmp_path / "elsewhere"):  # a forgotten first row has moved all the others down
        with pytest.raises(FedshotError, match="--id-prefix"):
            Fleet(rows, address, outbox=outbox).send(relay=True)
    assert counted(address) == 300


def test_the_rest_of_a_table_can_be_sent_past_a_conflict(aggregator, tmp_path):
    address = aggregator().address
    send(table(4), "1", address)
    with pytest.raises(FedshotError, match=r"nothing counted.*--if-changed keep to send the rest"):
        Fleet(table(300), address, outbox=tmp_path).send(relay=True)
    receipt = Fleet(table(300), address, outbox=tmp_path, if_changed="keep").send(relay=True)
    assert (receipt.counted, receipt.refused) == (299, 1)


def test_a_prefix_that_makes_an_id_too_long_is_refused():
    with pytest.raises(InputError, match="bad id"):
        Fleet(table(10), plan=PLAN, id_prefix="p" * 62)
