import json
import os
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from deployment.support import DEAD_PROXY, ROOT, need

NEEDS = {
    "docker": "a Docker engine",
    "kubernetes": "kube-apiserver and etcd",
    "namespaces": "root and nftables",
}


def pytest_collection_modifyitems(config, items):
    """These take minutes and change the machine, so they run only where `-m` names them."""
    for item in items:
        for marker, needs in NEEDS.items():
            if item.get_closest_marker(marker) and marker not in config.option.markexpr:
                item.add_marker(pytest.mark.skip(f"needs {needs}: run `make test-deploy`"))


@pytest.fixture(scope="session")
def engine():
    """A Docker client, once the image is built."""
    import docker

    need("docker")
    subprocess.run(["docker", "compose", "build", "--quiet"], cwd=ROOT, check=True)
    with closing(docker.from_env(timeout=300)) as client:
        yield client


@pytest.fixture
def host_proxy(engine, tmp_path_factory, monkeypatch):
    """Docker's client is told of a proxy, which it hands to every container. Nothing listens there."""
    folder = tmp_path_factory.mktemp("docker")
    usual = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")
    (folder / "cli-plugins").symlink_to(usual / "cli-plugins")
    proxies = {"httpProxy": DEAD_PROXY, "httpsProxy": DEAD_PROXY, "noProxy": "intranet.test"}
    (folder / "config.json").write_text(json.dumps({"proxies": {"default": proxies}}))
    monkeypatch.setenv("DOCKER_CONFIG", str(folder))
