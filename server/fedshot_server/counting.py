"""Who is counted: each id once, until the operator withdraws its signal."""

from collections.abc import Sequence

import numpy as np

from fedshot.errors import FedshotError
from fedshot.protocol.wire import Signals
from fedshot.v1 import fedshot_pb2 as pb
from fedshot_server.mirror import ERASED, Mirror, digests_of
from fedshot_server.screening import Outcomes, screen
from fedshot_server.state.head import Head, Stage
from fedshot_server.state.tables import signals_in
from fedshot_server.state.withdrawals import Withdrawal, digest_of, read_withdrawals, save_withdrawals


class NotCounted(FedshotError):
    """The operator named an id that has never been counted."""


class TooLate(FedshotError):
    """The result is frozen."""


def record(mirror: Mirror, batches: Sequence[Signals]) -> list[Outcomes]:
    """The outcome of each signal. Those counted are on disk, by one commit, when this returns."""
    fresh: dict[bytes, int] = {}
    answers = []
    with mirror.transaction() as head:
        room, counts = head.room, list(head.counts)
        for signals in batches:
            wave = mirror.wave_of.get(signals.plan)
            outcomes = screen(None if wave is None else mirror.estimators[wave], signals)
            answers.append(outcomes)
            _refuse_withdrawn(mirror, signals, outcomes)
            sound = (outcomes == pb.COUNTED) | (outcomes == pb.NOT_ADMITTED)
            if wave is None or not sound.any():
                continue
            start = head.logged + len(fresh)
            outcomes[sound] = _decide(mirror, signals.select(sound), outcomes[sound], fresh, room)
            if new := signals.select(outcomes == pb.COUNTED):
                mirror.tables.append(start, start + len(new), wave, new)
                counts[wave] += len(new)
        if fresh:
            head = head.changed(counts=tuple(counts), logged=head.logged + len(fresh))
            mirror.tables.save_head(head)
    if fresh:
        mirror.add_committed(head, fresh)
    return answers


def _refuse_withdrawn(mirror: Mirror, signals: Signals, outcomes: Outcomes) -> None:
    if not mirror.withdrawn or mirror.withdrawn.keys().isdisjoint(signals.ids):
        return
    for position in np.flatnonzero(outcomes == pb.COUNTED).tolist():
        withdrawn = mirror.withdrawn.get(signals.ids[position])
        if withdrawn and digest_of(signals, position) in withdrawn:
            outcomes[position] = pb.CONFLICT


def _decide(
    mirror: Mirror, signals: Signals, screened: Outcomes, fresh: dict[bytes, int], room: int
) -> list[int]:
    """The outcomes of well-formed signals. Those counted are added to `fresh`."""
    outcomes: list[int] = screened.tolist()
    stored = mirror.digests.get
    for position, (worker, digest) in enumerate(zip(signals.ids, digests_of(signals), strict=True)):
        known = stored(worker, fresh.get(worker))
        if known is not None:
            outcomes[position] = pb.ALREADY_COUNTED if known in (digest, ERASED) else pb.CONFLICT
        elif len(fresh) >= room:
            outcomes[position] = pb.CLOSED
        elif outcomes[position] == pb.COUNTED:
            fresh[worker] = digest
    return outcomes


def withdraw(mirror: Mirror, worker: bytes, request: int = 0, allow_same: bool = False) -> None:
    """Take a worker's signal out of the log. Unless `allow_same`, those very bytes are refused from now on.

    The signal may have moved the centres of later plans. They stay, since any centre serves.
    """
    with mirror.transaction() as head:
        if head.stage is Stage.FROZEN:
            raise TooLate("the study is closed and its result is frozen, so no signal can be withdrawn")
        if worker not in mirror.digests and worker not in mirror.withdrawn:
            raise NotCounted(f"no signal was counted under the id {worker.decode()!r}")
        withdrawals = read_withdrawals(mirror.tables)
        if request and any(earlier.request == request for earlier in withdrawals):
            return
        digest = None
        if worker in mirror.digests:
            head, digest = _remove(mirror, head, worker)
        withdrawals.append(Withdrawal(worker, request, digest))
        if allow_same:
            withdrawals = [
                Withdrawal(worker, each.request, None) if each.worker == worker else each
                for each in withdrawals
            ]
        save_withdrawals(mirror.tables, withdrawals)
        mirror.tables.save_head(head.changed(revision=head.revision + 1).reopened())


def _remove(mirror: Mirror, head: Head, worker: bytes) -> tuple[Head, bytes]:
    """Rewrites the entry that holds this worker. Returns the new head, and the digest of its signal."""
    entries = (entry for page in mirror.tables.pages(head, mirror.estimators) for entry in page.entries)
    entry = next(entry for entry in entries if b"\0" + worker + b"\0" in b"\0" + entry.workers)
    signals = signals_in([entry], mirror.estimators[entry.wave])
    position = signals.ids.index(worker)
    mirror.tables.replace(entry, signals.select(np.arange(len(signals)) != position))
    counts = list(head.counts)
    counts[entry.wave] -= 1
    return head.changed(counts=tuple(counts)), digest_of(signals, position)
