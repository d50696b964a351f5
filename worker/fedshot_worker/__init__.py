"""The worker: it encodes one signal and sends it. Also fleets, relays and the operator's calls."""

from fedshot_worker.client import Client, Status
from fedshot_worker.consent import Consent
from fedshot_worker.endpoint import Endpoint
from fedshot_worker.fleet import Fleet, encode, send
from fedshot_worker.receipt import Receipt
from fedshot_worker.relays import read_frames, read_signal_files, relay, relay_frames
from fedshot_worker.single import Signal

__all__ = [
    "Client",
    "Consent",
    "Endpoint",
    "Fleet",
    "Receipt",
    "Signal",
    "Status",
    "encode",
    "read_frames",
    "read_signal_files",
    "relay",
    "relay_frames",
    "send",
]
