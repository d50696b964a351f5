"""The relay of radio frames. One thread moves them from a pipe to the spool, while another sends them on."""

import os
import stat
from collections.abc import Callable
from pathlib import Path

from fedshot.errors import FedshotError
from fedshot.protocol.plan import Plan
from fedshot.system.address import DEFAULT_ADDRESS
from fedshot.system.progress import Advance, ignore_progress
from fedshot.v1 import fedshot_pb2 as pb
from fedshot_worker.client import Client
from fedshot_worker.endpoint import Endpoint
from fedshot_worker.frames import BinaryFile, arriving_frames
from fedshot_worker.intake import Arrivals, Intake
from fedshot_worker.receipt import Receipt, Refused
from fedshot_worker.spool import Spool

Show = Callable[[Refused | str], None]

# The right aggregator may come up, and a held study may open again. Frames with these stay in the spool.
MAY_COUNT_LATER = {pb.UNKNOWN_PLAN, pb.CLOSED}


def relay_frames(
    file: BinaryFile,
    plan: Plan,
    server: Endpoint | str = DEFAULT_ADDRESS,
    *,
    outbox: str | Path | None = None,
    advance: Advance = ignore_progress,
    show: Show = lambda news: None,
) -> Receipt:
    """Send the lines of a binary file or pipe as they arrive, after any that an earlier relay left unsent.

    A pipe cannot be read twice, so its frames wait in a spool in the folder `outbox`. While the pipe is
    open, the relay never gives up on an aggregator that cannot be reached. `show` is given each refusal at
    once, and a line about each outage.
    """
    spool, arrivals = Spool(outbox, plan.fingerprint), arriving_frames(file, plan)
    if not _is_regular_file(file):
        return _send_through(spool, arrivals, server, advance, show)

    receipt = _send_through(spool, iter([]), server, advance, show) if spool.path.exists() else Receipt()
    with Client(server) as client:
        for signals, refusals in arrivals:
            for refusal in refusals:
                receipt.refuse(refusal, show)
            receipt.add(signals, *client.submit_in_batches(signals, advance), show)
    return receipt


def _is_regular_file(file: BinaryFile) -> bool:
    """`seekable` would not do: on Windows it is true of a pipe."""
    try:
        return stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    except OSError:  # it has no descriptor
        return False


def _send_through(
    spool: Spool, arrivals: Arrivals, server: Endpoint | str, advance: Advance, show: Show
) -> Receipt:
    receipt, intake, outage_shown = Receipt(), Intake(spool, arrivals, show), False

    def keep_trying(cause: str) -> bool:
        nonlocal outage_shown
        is_open = intake.is_open()
        if is_open and not outage_shown:
            show(f"{cause}; frames will wait in {spool.path} until it is back")
            outage_shown = True
        return is_open

    with Client(server, keep_trying=keep_trying) as client, intake:
        while load := intake.next_load():
            for _ in range(load.damaged):
                lost = Refused(str(spool.path), "DAMAGED", "some frames fail their checksum, and are lost")
                receipt.refuse(lost, show)
            try:
                outcomes, size = client.submit_in_batches(load.signals, advance)
            except FedshotError as error:
                raise FedshotError(f"{error}; the frames wait in {spool.path} for the next run") from None
            outage_shown = False
            if MAY_COUNT_LATER.isdisjoint(outcomes):
                spool.erase(load.numbers)
            receipt.add(load.signals, outcomes, size, show)
    receipt += intake.receipt
    return receipt
