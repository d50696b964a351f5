"""The worker: it encodes one signal and sends it. Also fleets, relays and the operator's calls."""

from typing import TYPE_CHECKING

from fedshot.system.lazy import lazy_getattr

if TYPE_CHECKING:
    from fedshot_worker.client import Client, Status
    from fedshot_worker.consent import Consent
    from fedshot_worker.endpoint import Endpoint
    from fedshot_worker.fleet import Fleet, encode, send
    from fedshot_worker.frame_relay import relay_frames
    from fedshot_worker.frames import read_frames
    from fedshot_worker.receipt import Receipt
    from fedshot_worker.relays import read_signal_files, relay
    from fedshot_worker.single import Signal

# Each name is imported when first used: an operator and a relay need no tables and no methods.
_MODULES = {
    "Client": "client",
    "Consent": "consent",
    "Endpoint": "endpoint",
    "Fleet": "fleet",
    "Receipt": "receipt",
    "Signal": "single",
    "Status": "client",
    "encode": "fleet",
    "read_frames": "frames",
    "read_signal_files": "relays",
    "relay": "relays",
    "relay_frames": "frame_relay",
    "send": "fleet",
}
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
__getattr__ = lazy_getattr(__name__, _MODULES)


def __dir__() -> list[str]:
    return __all__
