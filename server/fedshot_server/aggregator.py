"""Running an aggregator."""

import asyncio
import sys
import threading
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Self

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from fedshot import limits
from fedshot.errors import FedshotError, InputError
from fedshot.protocol.plan import Plan
from fedshot.protocol.wire import CHANNEL_OPTIONS, SERVICE
from fedshot.results.result import Result
from fedshot.study import Study
from fedshot.system.address import DEFAULT_ADDRESS, Address
from fedshot_server.credentials import ServerCredentials
from fedshot_server.ledger import Ledger
from fedshot_server.monitor import LogFormat, Monitor
from fedshot_server.plans import load_plan
from fedshot_server.service import Service
from fedshot_server.stores import open_store
from fedshot_server.tallies import read_result
from fedshot_server.writer import TICK_SECONDS, Writer

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

DRAIN_SECONDS = 5.0
SERVER_OPTIONS = {
    **dict(CHANNEL_OPTIONS),
    "grpc.so_reuseport": 0,  # else a second aggregator would silently share the port
    "grpc.server.max_pending_requests": limits.MAX_QUEUED_CALLS,  # gRPC cancels calls past 1,000
    "grpc.server.max_pending_requests_hard_limit": limits.MAX_QUEUED_CALLS,
    "grpc.server_handshake_timeout_ms": 20_000,
    "grpc.max_connection_idle_ms": 30_000,
    # Only its age evicts a connection whose call has stalled. It also spreads fleets over new replicas.
    "grpc.max_connection_age_ms": 120_000,
    "grpc.max_connection_age_grace_ms": 300_000,
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,  # lets clients check that the link is alive
}


class Aggregator:
    """Serves one study from a background thread, from construction until `stop` or the end of a `with`.

    `study` is a study, a plan, or the path of a file with either. `state` is a file's path or a PostgreSQL
    URL; starting again on the same one resumes. Port 0 takes a free port: see `address`.
    `force` allows a deadline that has passed.
    """

    def __init__(
        self,
        study: Study | Plan | str | Path,
        state: str | Path,
        listen: str = DEFAULT_ADDRESS,
        *,
        credentials: ServerCredentials | None = None,
        metrics: str | None = None,
        log: LogFormat | None = None,
        force: bool = False,
    ) -> None:
        address = Address.parse(listen)
        if credentials is None and not address.is_loopback:
            raise InputError(
                f"listening on {address} needs TLS and tokens: run `fedshot credentials DIR --host NAME`, "
                "then serve with `--credentials DIR`"
            )
        plan = study if isinstance(study, Plan) else load_plan(study)
        self._stopping = threading.Event()
        self._finished = threading.Event()
        with ExitStack() as resources:
            self._ledger = Ledger(resources.enter_context(closing(open_store(state))), plan, force)
            self._monitor = Monitor(self._ledger, log)
            self.metrics_address = metrics and self._export_metrics(Address.parse(metrics), resources)

            started: Future[Address] = Future()
            thread = threading.Thread(target=self._run, args=(address, credentials, started), daemon=True)
            thread.start()
            resources.callback(thread.join)
            resources.callback(self._stopping.set)
            self.address = str(started.result())
            self._resources = resources.pop_all()
        self._state = state
        self._monitor.log.info(
            "serving",
            address=self.address,
            tls=credentials is not None,
            method=self.plan.method,
            bits=self.plan.bits,
            workers=self._ledger.head.workers,
            **({"metrics": self.metrics_address} if metrics else {}),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def plan(self) -> Plan:
        """The latest one."""
        return self._ledger.latest

    def wait_until_closed(self, timeout: float | None = None) -> bool:
        """Whether the study has closed by the end of the wait, with its result frozen or its signals held."""
        return self._finished.wait(timeout)

    def result(self) -> Result:
        """The frozen result, or the result so far. It can also be read after `stop`."""
        return read_result(self._state)

    def stop(self) -> None:
        """Answer the calls in progress, and let go of the port and the state. The study stays as it is."""
        self._resources.close()

    def _export_metrics(self, address: Address, resources: ExitStack) -> str:
        try:
            server, _ = prometheus_client.start_http_server(
                address.port, address.host.strip("[]"), self._monitor.registry
            )
        except OSError as error:
            raise FedshotError(f"cannot serve metrics on {address}: {error.strerror}") from None
        resources.callback(server.server_close)
        resources.callback(server.shutdown)
        return str(replace(address, port=server.server_port))

    def _run(self, address: Address, credentials: ServerCredentials | None, started: Future[Address]) -> None:
        try:
            with asyncio.Runner(loop_factory=new_event_loop) as runner:
                runner.run(self._serve(address, credentials, started))
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    async def _serve(
        self, address: Address, credentials: ServerCredentials | None, started: Future[Address]
    ) -> None:
        server = grpc.aio.server(options=list(SERVER_OPTIONS.items()))
        address = _bind(server, address, credentials)
        writer = Writer(self._ledger, self._monitor)
        service = Service(writer, self._monitor, credentials.token_key if credentials else None)
        probe = health.aio.HealthServicer()
        server.add_generic_rpc_handlers([service.handlers()])
        health_pb2_grpc.add_HealthServicer_to_server(probe, server)
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        await server.start()
        started.set_result(address)

        statuses, reported = health_pb2.HealthCheckResponse, None
        while not self._stopping.is_set():
            if reported != self._monitor.healthy:
                reported = self._monitor.healthy
                for name in ("", SERVICE):
                    await probe.set(name, statuses.SERVING if reported else statuses.NOT_SERVING)
            if self._ledger.finished:
                self._finished.set()
            else:
                self._finished.clear()
            await asyncio.sleep(TICK_SECONDS)

        await probe.enter_graceful_shutdown()
        service.drain()
        await server.stop(DRAIN_SECONDS)
        await writer.stop()
        self._monitor.log.info("stopped", workers=self._ledger.head.workers)


def _bind(server: grpc.aio.Server, address: Address, credentials: ServerCredentials | None) -> Address:
    if address.host == "localhost":  # gRPC is content to get one of its two addresses
        address = replace(address, host="127.0.0.1")
    try:
        if credentials is None:
            port = server.add_insecure_port(str(address))
        else:
            port = server.add_secure_port(str(address), grpc.ssl_server_credentials([credentials.key_pair()]))
    except RuntimeError:
        raise FedshotError(f"cannot listen on {address}: it is in use, or not this machine's") from None
    return replace(address, port=port)
