"""What crosses a socket, read with none of fedshot's code.

`PYTHONPATH=tests python -m deployment.wire` prints the table of docs/deployment.md.
"""

from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import hpack

from calls import Recorder, drafted, table
from fedshot.results.text import aligned
from fedshot_server import Aggregator, ServerCredentials, TokenKey, make_credentials
from fedshot_worker import Endpoint, Fleet

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, CONTROL = 0, 1, {3, 4, 6, 7, 8}  # reset, settings, ping, go away, window update


class TwoWayRecorder(Recorder):
    def __init__(self, target):
        self.downlinks = []
        super().__init__(target)

    def _pump(self, source, sink, record):
        if not any(record is uplink for uplink in self.uplinks):
            self.downlinks.append(record)
        super()._pump(source, sink, record)


@dataclass
class Stream:
    headers: dict = field(default_factory=dict)
    body: bytes = b""

    @property
    def message(self):
        """The only one, uncompressed."""
        assert self.body[:5] == (len(self.body) - 5).to_bytes(5)
        return self.body[5:]


def streams(link):
    """The calls, or the answers, of one HTTP/2 connection. Every byte is in one, or in a control frame."""
    found, decoder, rest = {}, hpack.Decoder(), bytes(link).removeprefix(PREFACE)
    while rest:
        length, kind, number = int.from_bytes(rest[:3]), rest[3], int.from_bytes(rest[5:9])
        content, rest = rest[9 : 9 + length], rest[9 + length :]
        if kind == HEADERS:
            found.setdefault(number, Stream()).headers.update(decoder.decode(content))
        elif kind == DATA:
            found[number].body += content
        else:
            assert kind in CONTROL
    return list(found.values())


def fields(message):
    """A protobuf message by field number, with unknown fields too. None may repeat."""
    found, rest = {}, iter(message)

    def varint():
        byte = next(rest)
        return byte if byte < 128 else byte - 128 + (varint() << 7)

    for tag in rest:
        number, kind = divmod(tag, 8)
        assert number not in found
        found[number] = (
            varint() if kind == 0 else bytes(next(rest) for _ in range(8 if kind == 1 else varint()))
        )
    return found


def measure(folder, tls, workers=1, *, has_plan=True, relay=False):
    """Bytes a worker: (payload, message, TCP up, TCP down), for d = 2, B = 32 and ids of 8 bytes."""
    plan = drafted(table(10_000), method="mre-c", bits=32)
    make_credentials(folder)
    ids, key = [f"{number:08}" for number in range(workers)], TokenKey.read(folder / "token.key")
    tokens = [key.issue("relay")] if relay else [key.issue("worker", worker) for worker in ids]
    credentials = ServerCredentials.from_folder(folder) if tls else None
    with (
        Aggregator(plan, folder / "state.db", "127.0.0.1:0", credentials=credentials) as aggregator,
        TwoWayRecorder(aggregator.address) as recorder,
    ):
        server = Endpoint(recorder.address, folder / "ca.pem", tokens) if tls else recorder.address
        options = {"worker_column": "id", "plan": plan if has_plan else None, "outbox": folder}
        assert Fleet(table(workers) | {"id": ids}, server, **options).send(relay=relay).counted == workers
    totals = [sum(map(len, links)) for links in (recorder.uplinks, recorder.downlinks)]
    if tls:
        return None, None, *(total / workers for total in totals)
    messages = [
        s.message for link in recorder.uplinks for s in streams(link) if "Submit" in s.headers[":path"]
    ]
    sizes = [sum(len(fields(message)[3]) for message in messages), sum(map(len, messages))]
    return tuple(total / workers for total in [*sizes, *totals])


if __name__ == "__main__":
    ways = {
        "One worker, with a plan file": {},
        "One worker that asks for the plan": {"has_plan": False},
        "A fleet of 1,000 on one connection": {"workers": 1000},
        "A relay of 10": {"workers": 10, "relay": True},
        "A relay of 1,000": {"workers": 1000, "relay": True},
    }
    rows = []
    for way, options in ways.items():
        with TemporaryDirectory() as plain, TemporaryDirectory() as secure:
            sizes = [*measure(Path(plain), False, **options), *measure(Path(secure), True, **options)[2:]]
        rows.append([way, *(f"{size:,.0f}" for size in sizes)])
    print(aligned(["bytes a worker", "payload", "message", "up", "down", "TLS up", "TLS down"], rows))
