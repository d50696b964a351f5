"""The aggregator: it collects signals over gRPC, stores them durably and computes the result."""

from fedshot_server.aggregator import Aggregator
from fedshot_server.combining import combine
from fedshot_server.credentials import ServerCredentials, TokenKey, make_credentials
from fedshot_server.plans import load_plan
from fedshot_server.tallies import read_plan, read_result

__all__ = [
    "Aggregator",
    "ServerCredentials",
    "TokenKey",
    "combine",
    "load_plan",
    "make_credentials",
    "read_plan",
    "read_result",
]
