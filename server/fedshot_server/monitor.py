"""Logs, metrics and health. They hold counts and causes: never an id, a payload or a token."""

import sys
import time
import traceback
from collections.abc import Sequence
from typing import Literal, TextIO

import numpy as np
import structlog
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from fedshot.errors import FedshotError
from fedshot.protocol.wire import OUTCOME_NAMES
from fedshot_server.ledger import Ledger
from fedshot_server.screening import Outcomes
from fedshot_server.state.head import Stage

LogFormat = Literal["text", "json"]

STALLED_SECONDS = 30.0  # that one transaction may take, before the store is taken to hang
WAYS_ON = "withdraw a signal, serve with a later deadline or a larger close_after, or close it for good"


class Monitor:
    def __init__(self, ledger: Ledger, log_format: LogFormat | None) -> None:
        self.log = _logger(log_format, sys.stderr)
        self.registry = registry = CollectorRegistry()
        self._ledger = ledger
        self._failures: dict[str, str] = {}  # the cause, by the activity that is failing
        self._logged_wave, self._logged_stage = ledger.latest.wave, Stage.OPEN
        self._logged_obstacle: str | None = None

        ProcessCollector(registry=registry)
        self.commit_seconds = Histogram(
            "fedshot_commit_seconds", "Time to check and store", registry=registry
        )
        self._signals = Counter("fedshot_signals", "Signals by outcome", ["outcome"], registry=registry)
        self.failed_calls = Counter("fedshot_failed_calls", "Calls by status", ["status"], registry=registry)
        for name, meaning, read in [
            ("workers", "Workers counted, by all replicas", lambda: ledger.head.workers),
            ("plans", "Plans so far", lambda: len(ledger.head.counts)),
            ("closed", "1 once the study is closed", lambda: ledger.head.closed),
            ("failing", "1 while the state cannot be used", lambda: bool(self._failures) or not self.healthy),
        ]:
            Gauge(f"fedshot_{name}", meaning, registry=registry).set_function(read)

    @property
    def healthy(self) -> bool:
        """A failed commit does not count: a replica that is sent no signal could never recover from it."""
        since = self._ledger.mirror.waiting_since
        is_stalled = since is not None and time.monotonic() - since > STALLED_SECONDS
        return "upkeep" not in self._failures and not is_stalled

    def count(self, outcomes: Sequence[Outcomes]) -> None:
        for outcome, count in enumerate(np.bincount(np.concatenate(outcomes)).tolist()):
            if count:
                self._signals.labels(OUTCOME_NAMES[outcome].lower()).inc(count)

    def log_progress(self) -> None:
        """What has changed since the last call."""
        ledger, head = self._ledger, self._ledger.head
        if ledger.latest.wave != self._logged_wave:
            self._logged_wave = ledger.latest.wave
            self.log.info("new plan", wave=ledger.latest.wave, workers=head.workers)
        if ledger.scrub_obstacle != self._logged_obstacle:
            self._logged_obstacle = ledger.scrub_obstacle
            if ledger.scrub_obstacle:
                self.log.info("erasing from the files has to wait", cause=ledger.scrub_obstacle)
            else:
                self.log.info("erased from the files")
        if head.stage is not self._logged_stage and (ledger.finished or not head.closed):
            self._logged_stage = head.stage
            if head.stage is Stage.OPEN:
                self.log.info("open again", workers=head.workers)
            elif head.stage is Stage.HELD:
                self.log.info("closed", workers=head.workers, signals_erased=False, next=WAYS_ON)
            else:
                self.log.info("closed", workers=head.workers, signals_erased=head.erased)

    def failed(self, activity: str, error: Exception) -> None:
        """Logs once for as long as the cause stays the same."""
        cause = describe(error)
        if self._failures.get(activity) != cause:
            self._failures[activity] = cause
            self.log.error(f"{activity} failed", cause=cause)

    def succeeded(self, activity: str) -> None:
        if self._failures.pop(activity, None):
            self.log.info(f"{activity} works again")


def describe(error: Exception) -> str:
    """The text of an unforeseen error might quote a signal, so give only its type and place."""
    if isinstance(error, FedshotError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {place.name}, {place.filename}:{place.lineno}"


class _Lines(structlog.WriteLogger):
    def info(self, message: str) -> None:
        try:
            self.msg(message)
        except OSError:  # a full disk or a closed pipe must not stop the service
            return

    error = info


def _logger(log_format: LogFormat | None, stream: TextIO) -> structlog.typing.FilteringBoundLogger:
    renderer = (
        structlog.processors.JSONRenderer()
        if log_format == "json"
        else structlog.processors.LogfmtRenderer(
            key_order=["timestamp", "level", "event"], bool_as_flag=False
        )
    )
    logger: structlog.typing.FilteringBoundLogger = structlog.wrap_logger(
        _Lines(stream),
        [structlog.processors.add_log_level, structlog.processors.TimeStamper("iso"), renderer],
        structlog.make_filtering_bound_logger("info" if log_format else "critical"),
    )
    return logger
