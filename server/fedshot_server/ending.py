"""How a study ends. Each step is committed by itself, so that a restart or another replica can do the rest.

Freezing and erasing cannot be undone, so they need a reliable result or the operator's `force`.
"""

import msgspec

from fedshot.errors import FedshotError
from fedshot.results.result import Result
from fedshot_server.mirror import Mirror
from fedshot_server.state.head import Head, Stage
from fedshot_server.state.tables import RESULT
from fedshot_server.tallies import Decoder, Extent


class Unreliable(FedshotError):
    def __init__(self, result: Result) -> None:
        # A finding's own text may be too long for a gRPC status.
        causes = ", ".join(dict.fromkeys(finding.kind for finding in result.findings if finding.fatal))
        problem = f"the result is not reliable ({causes})" if result.workers else "no signal has arrived"
        super().__init__(
            f"{problem}, and closing cannot be undone; see `fedshot result`, or close with --force"
        )


def close(mirror: Mirror, decoder: Decoder, force: bool) -> None:
    """Stop counting, and freeze the result. If signals that came meanwhile have spoilt it, take that back."""
    with mirror.transaction() as head:
        if head.stage is not Stage.FROZEN:
            mirror.tables.save_head(head.changed(stage=Stage.CLOSING, forced=force or head.forced))
    while mirror.refresh().stage is Stage.CLOSING:
        conclude(mirror, decoder)
    if snapshot := mirror.snapshot():
        raise Unreliable(decoder.result(snapshot))


def must_conclude(head: Head) -> bool:
    return head.closed and head.stage in (Stage.OPEN, Stage.CLOSING)


def conclude(mirror: Mirror, decoder: Decoder) -> None:
    """Freeze the result of a study that takes no more signals, or else hold the study."""
    snapshot = mirror.snapshot()
    if snapshot is None:
        return
    result = decoder.result(snapshot)
    with mirror.transaction() as head:
        if not must_conclude(head) or Extent.of(head) != snapshot.extent:
            return  # another replica has changed something
        if result.reliable or head.forced:
            mirror.tables.save_record(RESULT, msgspec.json.encode(result))
            mirror.tables.save_head(head.changed(stage=Stage.FROZEN))
        else:
            mirror.tables.save_head(head.changed(stage=Stage.HELD).reopened())


def must_erase(head: Head) -> bool:
    return head.stage is Stage.FROZEN and not head.terms.keep_signals and not head.erased


def erase(mirror: Mirror) -> None:
    with mirror.transaction() as head:
        if must_erase(head):
            mirror.tables.erase_payloads()
            mirror.tables.save_head(head.changed(erased=True, revision=head.revision + 1))


def must_scrub(head: Head) -> bool:
    return head.scrubbed < head.revision


def scrub(mirror: Mirror) -> None:
    """Remove what was erased or withdrawn from the database's files. Raises Busy during a backup."""
    store = mirror.tables.store
    store.wipe_log()  # first too, so that no table is rewritten in vain
    with mirror.transaction() as rewritten:
        mirror.tables.rewrite()
    store.wipe_log()
    with mirror.transaction() as head:
        mirror.tables.save_head(head.changed(scrubbed=max(head.scrubbed, rewritten.revision)))
