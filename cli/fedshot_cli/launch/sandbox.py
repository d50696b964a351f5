"""Containers on a network of their own, with no route out. However a run ends, all of them are removed."""

import io
import secrets
import signal
import tarfile
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import docker
from docker.models.containers import Container

from fedshot.errors import FedshotError, InputError

LABEL = "fedshot.launch"
USER = 10001  # the image's


class Sandbox:
    def __init__(self, client: docker.DockerClient, image: str) -> None:
        self.client, self.image = client, client.images.get(image).id
        self.name = f"fedshot-{secrets.token_hex(4)}"
        self.interrupted = False

    def start(self, role: str, command: list[str], files: Mapping[str, bytes | Path]) -> Container:
        """The files are copied to the container's own volume, so the engine may be on another machine."""
        self.check_interrupt()
        container = self.client.containers.create(
            self.image,
            command,
            labels={LABEL: self.name, f"{LABEL}.role": role},
            network=self.name,
            networking_config={self.name: self.client.api.create_endpoint_config(aliases=[role])},
            mounts=[docker.types.Mount("/state", None)],
            working_dir="/state",
            # Docker hands the host's proxy to every container, and no proxy can reach this network.
            environment={"FEDSHOT_OUTBOX": "/state", "no_grpc_proxy": "aggregator"},
            read_only=True,
            cap_drop=["ALL"],
            security_opt=["no-new-privileges:true"],
        )
        with tempfile.TemporaryFile() as archive:
            with tarfile.open(fileobj=archive, mode="w") as tar:
                for name, source in files.items():
                    content = source.read_bytes() if isinstance(source, Path) else source
                    entry = tarfile.TarInfo(name)
                    entry.size, entry.mode, entry.uid = len(content), 0o400, USER
                    tar.addfile(entry, io.BytesIO(content))
            archive.seek(0)
            container.put_archive("/state", archive)
        container.start()
        return container

    def await_some(self, running: Mapping[str, Container]) -> list[str]:
        """The names of those that ended next. If one failed, its last words are the error."""
        while True:
            self.check_interrupt()
            for container in running.values():
                container.reload()
            ended = [name for name, container in running.items() if container.status in ("exited", "dead")]
            for name in ended:
                if status := running[name].attrs["State"]["ExitCode"]:
                    cause = running[name].logs(tail=1).decode(errors="replace").removeprefix("fedshot: ")
                    kind = InputError if status == 2 else FedshotError
                    raise kind(f"{name} ended with status {status}: {cause}")
            if ended:
                return ended
            time.sleep(0.1)

    def remove_containers(self) -> None:
        for container in self.client.containers.list(all=True, filters={"label": f"{LABEL}={self.name}"}):
            container.remove(force=True, v=True)

    def check_interrupt(self) -> None:
        if self.interrupted:
            raise KeyboardInterrupt


@contextmanager
def open_sandbox(image: str) -> Iterator[Sandbox]:
    """Signals take effect between calls to the engine, so that none leaves a container half made."""
    try:
        with ExitStack() as cleanup:
            client = cleanup.enter_context(closing(docker.from_env(timeout=300)))
            box = Sandbox(client, image)
            for name in {"SIGINT", "SIGTERM", "SIGHUP"} & signal.Signals.__members__.keys():
                earlier = signal.signal(signal.Signals[name], lambda *_: setattr(box, "interrupted", True))
                cleanup.callback(signal.signal, signal.Signals[name], earlier)
            cleanup.callback(client.networks.create(box.name, internal=True, labels={LABEL: box.name}).remove)
            cleanup.callback(box.remove_containers)
            yield box
    except docker.errors.ImageNotFound:
        raise InputError(f"there is no image {image}; `docker compose build` in a clone makes it") from None
    except docker.errors.DockerException as error:
        raise FedshotError(f"cannot use Docker: {error}") from None
