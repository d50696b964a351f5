"""Workers on hosts of their own, over a bad network. Each host is a network namespace with no route out."""

import json
import os
import subprocess
import time
from contextlib import ExitStack

import pytest

from deployment.support import need, output_of, write_case
from fedshot_server import make_credentials
from harness import FEDSHOT, unavailable

pytestmark = pytest.mark.namespaces

AGGREGATOR, WORKERS = 1, (2, 3, 4)  # a host's number ends its address


class Network:
    def __init__(self, folder, cleanup):
        self.folder, self.cleanup, self.prefix = folder, cleanup, f"fedshot-{os.urandom(4).hex()}"
        for host in (AGGREGATOR, *WORKERS):
            output_of("ip", "netns", "add", f"{self.prefix}-{host}")
            cleanup.callback(output_of, "ip", "netns", "delete", f"{self.prefix}-{host}")
        self.ip(AGGREGATOR, "link add eth0 type bridge")
        for host in WORKERS:
            self.ip(AGGREGATOR, f"link add to{host} type veth peer name eth0 netns {self.prefix}-{host}")
            self.ip(AGGREGATOR, f"link set to{host} master eth0 up")
        for host in (AGGREGATOR, *WORKERS):
            self.ip(host, f"address add 10.77.0.{host}/24 dev eth0")
            self.ip(host, "link set eth0 gso_max_segs 1 up")  # so that a packet is what a wire would carry
            self.ip(host, "link set lo up")

    def ip(self, host, command):
        output_of("ip", "-n", f"{self.prefix}-{host}", *command.split())

    def on(self, host):
        return ["ip", "netns", "exec", f"{self.prefix}-{host}"]

    def filter(self, host, rules):
        """Of what arrives. A packet that is dropped as it leaves would give its sender an error."""
        chain = f"chain arriving {{ type filter hook input priority 0; {rules}; }}"
        output_of(*self.on(host), "nft", "-f", "-", input=f"table ip faults {{ {chain}; }}\n")

    def packets(self, host):
        listing = json.loads(output_of(*self.on(host), "nft", "--json", "list", "ruleset"))["nftables"]
        steps = [step for entry in listing for step in entry.get("rule", {}).get("expr", [])]
        return [step["counter"]["packets"] for step in steps if "counter" in step]

    def start(self, host, *arguments):
        direct = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        command = [*self.on(host), *FEDSHOT, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=self.folder, env=direct, stdout=subprocess.PIPE, text=True)
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.kill)
        return process

    def serve(self, ids):
        make_credentials(self.folder, hosts=["10.77.0.1"], fleet=ids)
        self.start(AGGREGATOR, "serve", "study.toml", "--listen=0.0.0.0:50051", "--credentials=.")
        self.ask("status")

    def ask(self, command):
        options = ["--ca=ca.pem", "--token-file=operator.token", "--timeout=60", "--json"]
        return answer(self.start(AGGREGATOR, command, *options))

    def work(self, host, *arguments):
        options = ["--server=10.77.0.1:50051", "--ca=ca.pem", "--token-file=fleet.token", "--json"]
        return self.start(host, *arguments, *options, f"--outbox=outbox-{host}")


def answer(process):
    printed = process.communicate(timeout=400)[0]
    assert process.returncode == 0
    return json.loads(printed)


@pytest.fixture
def network(tmp_path):
    need("ip", "nft")
    if os.geteuid() != 0:
        unavailable("network namespaces need root")
    with ExitStack() as cleanup:
        yield Network(tmp_path, cleanup)


def test_a_fifth_of_the_packets_are_lost_each_way(network, tmp_path):
    """With default settings. Each worker has its own process, so that many handshakes meet the loss."""
    ids = [f"site-{number}" for number in range(12)]
    expected = write_case(tmp_path, ids, 20)
    network.serve(ids)
    for host in (AGGREGATOR, *WORKERS):
        network.filter(host, "iifname eth0 counter numgen random mod 5 == 0 counter drop")
    workers = [
        network.work(WORKERS[number % 3], "send", f"rows/{worker}.csv", "--id", worker)
        for number, worker in enumerate(ids)
    ]
    assert [answer(worker)["workers"] for worker in workers] == [1] * 12
    result = network.ask("result")
    assert (result["workers"], result["estimate"]) == (12, expected)
    arrived, dropped = map(sum, zip(*map(network.packets, (AGGREGATOR, *WORKERS)), strict=True))
    print(f"{dropped} of {arrived} packets were dropped")
    assert 0.1 < dropped / arrived < 0.3


def test_fleets_finish_after_a_partition_heals(network, tmp_path):
    ids = [f"device-{number}" for number in range(6000)]
    expected = write_case(tmp_path, ids, 1, method="mre-c", bits=64)
    network.serve(ids)
    # Part of the way through, one host stops hearing the aggregator, which stops hearing another.
    network.filter(2, "iifname eth0 quota over 30 kbytes drop")
    network.filter(AGGREGATOR, "ip saddr 10.77.0.3 quota over 100 kbytes drop")
    *cut_off, connected = [
        network.work(host, "fleet", "all.csv", f"--part={part}/3", "--timeout=300")
        for part, host in enumerate(WORKERS)
    ]
    assert answer(connected)["counted"] == 2000
    time.sleep(65)  # longer than a call waits, so that TCP alone cannot mend it
    assert 2000 < network.ask("status")["workers"] < 6000
    assert [fleet.poll() for fleet in cut_off] == [None, None]

    for host in (AGGREGATOR, 2):
        output_of(*network.on(host), "nft", "delete", "table", "ip", "faults")
    receipts = [answer(fleet) for fleet in cut_off]
    assert [receipt["counted"] + receipt["already_counted"] for receipt in receipts] == [2000, 2000]
    assert receipts[0]["already_counted"] > 0  # stored, though the answer was lost
    result = network.ask("result")
    assert (result["workers"], result["estimate"]) == (6000, expected)
