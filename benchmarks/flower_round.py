"""The yardstick for a round: Flower's gRPC server and clients, averaging each site's least squares fit.

Run it by Flower's own Python, and only where loopback is the one network device. It prints the CPU seconds
and peak megabytes of the server and then of each client.
"""

import os
import socket
import subprocess
import sys
import time

ADDRESS = ("127.0.0.1", 8080)


def server(sites):
    from flwr.common import ndarrays_to_parameters
    from flwr.server import ServerConfig, start_server, strategy

    averaging = strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=int(sites),
        min_available_clients=int(sites),
        initial_parameters=ndarrays_to_parameters([]),
        fit_metrics_aggregation_fn=lambda metrics: {"sites": len(metrics)},
    )
    history = start_server(
        server_address="{}:{}".format(*ADDRESS), config=ServerConfig(1, 60), strategy=averaging
    )
    assert history.metrics_distributed_fit == {"sites": [(1, int(sites))]}


def client(path):
    import numpy as np
    from flwr.client import NumPyClient, start_client

    class Site(NumPyClient):
        def fit(self, parameters, config):
            x, y = np.loadtxt(path, delimiter=",", skiprows=1, unpack=True)
            return [np.polyfit(x, y, 1)], len(y), {}

    start_client(server_address="{}:{}".format(*ADDRESS), client=Site().to_client(), insecure=True)


def one_round(sites, path):
    def start(*role):
        return subprocess.Popen(["timeout", "120", sys.executable, __file__, *role], stdout=sys.stderr)

    processes = [start("server", sites)]
    for _ in range(600):
        with socket.socket() as probe:
            if probe.connect_ex(ADDRESS) == 0:
                break
        time.sleep(0.1)
    processes += [start("client", path) for _ in range(int(sites))]
    for process in processes:
        _, status, used = os.wait4(process.pid, 0)
        assert status == 0
        print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)


if __name__ == "__main__":
    # Flower calls home. Its switches for that are set too, but only the namespace is a guarantee.
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("this needs a network namespace with loopback alone")
    os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    {"server": server, "client": client, "round": one_round}[sys.argv[1]](*sys.argv[2:])
