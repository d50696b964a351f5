"""The manifests: a real API server judges them, and Docker runs their containers."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from deployment.support import ROOT, need, output_of, write_case
from fedshot_server import make_credentials
from harness import free_port, run_json, wait_for

MANIFESTS = ROOT / "deploy" / "kubernetes"
HOST = "aggregator.fedshot.svc"
INDEXES = ["0", "1", "2", "3"]
SECRETS = {
    "aggregator": ["ca.pem", "server.pem", "server.key", "token.key"],
    "workers": ["ca.pem", *(f"worker-{index}.token" for index in INDEXES)],
}


def workload(name):
    need("kubectl")
    documents = yaml.safe_load_all(output_of("kubectl", "kustomize", MANIFESTS / name))
    [found] = [document for document in documents if "template" in document.get("spec", {})]
    return found


@pytest.mark.parametrize(("name", "kind"), [("job", "containers"), ("daemonset", "initContainers")])
def test_workers_reach_the_aggregator_without_the_clusters_proxy(name, kind):
    *_, document = yaml.safe_load_all((MANIFESTS / name / f"{name}.yaml").read_text())
    [worker] = document["spec"]["template"]["spec"][kind]
    assert f"--server={HOST}:50051" in worker["args"]
    assert {"name": "no_grpc_proxy", "value": HOST} in worker["env"]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """For an API server on loopback, with no nodes."""
    need("etcd", "kube-apiserver", "kubectl")
    folder, port = tmp_path_factory.mktemp("cluster"), free_port()
    etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    address = f"https://127.0.0.1:{port}"
    make_credentials(folder)
    token = (folder / "token.key").read_text().strip()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    config = {
        "clusters": [{"name": "test", "cluster": {"server": address, "certificate-authority": "ca.pem"}}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(config))
    servers = [
        f"etcd --listen-client-urls={etcd} --advertise-client-urls={etcd} --listen-peer-urls={peers}",
        f"kube-apiserver --etcd-servers={etcd} --bind-address=127.0.0.1 --secure-port={port}"
        " --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --token-auth-file=tokens.csv"
        " --tls-cert-file=server.pem --tls-private-key-file=server.key --service-account-issuer=test"
        " --service-account-key-file=ca.pem --service-account-signing-key-file=ca.key"
        " --disable-admission-plugins=ServiceAccount",  # no controller runs to make the default account
    ]

    def kubectl(*arguments, document=None):
        command = ["kubectl", *map(str, arguments)]
        return subprocess.run(command, input=json.dumps(document), capture_output=True, text=True)

    with ExitStack() as cleanup:
        environment = cleanup.enter_context(pytest.MonkeyPatch.context())
        environment.setenv("KUBECONFIG", str(folder / "config"))
        environment.setenv("KUBECACHEDIR", str(folder / "cache"))
        log = cleanup.enter_context((folder / "log").open("w"))
        for server in servers:
            process = cleanup.enter_context(subprocess.Popen(server.split(), cwd=folder, stderr=log))
            cleanup.callback(process.kill)
        wait_for(lambda: kubectl("get", "--raw=/readyz").returncode == 0, 200)
        for name in ("aggregator", "daemonset"):  # for their namespaces
            assert kubectl("apply", "-k", MANIFESTS / name).returncode == 0
        yield kubectl


def admit(kubectl, name, namespace):
    """Pod Security refuses only pods, so make one as the controller would."""
    pod = {"apiVersion": "v1", "kind": "Pod", **workload(name)["spec"]["template"]}
    pod["metadata"] |= {"name": f"{name}-pod", "namespace": namespace}
    return kubectl("create", "--warnings-as-errors", "-f", "-", document=pod)


@pytest.mark.kubernetes
@pytest.mark.parametrize("name", sorted(path.name for path in MANIFESTS.iterdir()))
def test_the_api_server_accepts_the_manifests_and_their_pods(kubectl, name):
    applied = kubectl("apply", "--validate=strict", "--warnings-as-errors", "-k", MANIFESTS / name)
    assert applied.returncode == 0, applied.stderr
    admitted = admit(kubectl, name, workload(name)["metadata"]["namespace"])
    assert admitted.returncode == 0, admitted.stderr


@pytest.mark.kubernetes
def test_the_restricted_level_is_enforced_and_only_host_paths_break_it(kubectl):
    refusal = admit(kubectl, "daemonset", "fedshot").stderr.strip()
    assert re.search(
        r'violates PodSecurity "restricted:latest": restricted volume types \([^()]*\)$', refusal
    )


@pytest.mark.kubernetes
def test_the_manual_makes_what_the_manifests_mount(kubectl, tmp_path, monkeypatch):
    manual = (ROOT / "docs/deployment.md").read_text("utf-8").partition("\n## Kubernetes")[2]
    write_case(tmp_path, INDEXES, 30)
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    output_of("bash", "-ec", re.search(r"```sh\n(.*?)```", manual, re.DOTALL)[1], cwd=tmp_path)
    for thing, names in {
        "configmap/study": ["study.toml"],
        **{f"secret/{k}": v for k, v in SECRETS.items()},
    }.items():
        assert set(json.loads(kubectl("-n", "fedshot", "get", thing, "-o", "json").stdout)["data"]) == set(
            names
        )


@pytest.fixture
def start_pod(engine, tmp_path):
    """Stands in for the kubelet, for the fields that the manifests use. Volumes are folders of `tmp_path`.

    Pods share this machine's network, where the test's PostgreSQL and operator are.
    """
    started = []

    def source_of(volume):
        match volume:
            case {"hostPath": {"path": path}}:
                return tmp_path / "node" / Path(path).name
            case (
                {"secret": {"secretName": name}}
                | {"configMap": {"name": name}}
                | {"persistentVolumeClaim": {"claimName": name}}
            ):
                return tmp_path / name

    def start_pod(name, fields, kind="containers"):
        pod = workload(name)["spec"]["template"]["spec"]
        [container], security = pod[kind], pod["securityContext"]
        environment, mounts = {}, {}
        for variable in container.get("env", []):
            match variable:
                case {"valueFrom": {"fieldRef": {"fieldPath": key}} | {"secretKeyRef": {"key": key}}}:
                    environment[variable["name"]] = fields[key]
                case {"value": value}:
                    environment[variable["name"]] = value
        volumes = {volume["name"]: source_of(volume) for volume in pod["volumes"]}
        for mount in container.get("volumeMounts", []):
            part = re.sub(r"\$\((\w+)\)", lambda found: environment[found[1]], mount.get("subPathExpr", ""))
            source = volumes[mount["name"]] / mount.get("subPath", part)
            if not source.exists():
                source.mkdir(parents=True)
            for path in [source, *source.rglob("*")]:  # in place of fsGroup, which would need root
                if path.stat().st_uid == tmp_path.stat().st_uid:
                    path.chmod(0o777)
            mounts[source] = {"bind": mount["mountPath"], "mode": "ro" if mount.get("readOnly") else "rw"}
        running = engine.containers.run(
            container["image"],
            container.get("args"),
            entrypoint=container.get("command"),
            environment=environment,
            volumes=mounts,
            user=f"{security['runAsUser']}:{security['runAsGroup']}",
            read_only=container["securityContext"]["readOnlyRootFilesystem"],
            cap_drop=container["securityContext"]["capabilities"]["drop"],
            mem_limit=container["resources"]["limits"]["memory"].removesuffix("i"),
            network_mode="host",
            extra_hosts={HOST: "127.0.0.1"},
            detach=True,
        )
        started.append(running)
        if probe := container.get("readinessProbe"):
            wait_for(lambda: running.exec_run(probe["exec"]["command"]).exit_code == 0)
        return running

    yield start_pod
    for container in started:
        container.remove(force=True)


@pytest.mark.docker
@pytest.mark.parametrize("aggregator", ["aggregator", "postgres"])
def test_the_containers_of_the_manifests_complete_a_study(start_pod, tmp_path, request, aggregator):
    assert workload("job")["spec"]["completions"] == len(INDEXES)
    expected = write_case(tmp_path, [*INDEXES, "node-a"], 30)
    make_credentials(tmp_path, hosts=[HOST], workers=[*INDEXES, "node-a"])
    places = SECRETS | {
        "workers": [*SECRETS["workers"], "worker-node-a.token"],
        "study": ["study.toml"],
        "node": [],
    }
    for place, names in places.items():
        (tmp_path / place).mkdir()
        for name in names:
            (tmp_path / place / name).write_bytes((tmp_path / name).read_bytes())
    (tmp_path / "rows/node-a.csv").rename(tmp_path / "node/rows.csv")
    database = {"url": request.getfixturevalue("postgres").new_database()} if aggregator == "postgres" else {}

    def said_by(pod):
        assert pod.wait(timeout=200)["StatusCode"] == 0, pod.logs()
        return pod.logs().decode()

    def job_pod(index):
        return start_pod("job", {"metadata.annotations['batch.kubernetes.io/job-completion-index']": index})

    first = start_pod(aggregator, database)
    for pod in [job_pod(index) for index in INDEXES]:
        assert "was counted" in said_by(pod)
    first.kill()
    node = start_pod("daemonset", {"spec.nodeName": "node-a"}, "initContainers")
    start_pod(aggregator, database)
    assert "was counted" in said_by(node)
    assert "was already counted" in said_by(job_pod("0"))
    assert all(list(folder.glob("*.db")) for folder in (tmp_path / "outbox/0", tmp_path / "node/outbox"))
    assert start_pod("daemonset", {}).exec_run("true").exit_code == 0

    result = run_json("result", "--ca", tmp_path / "ca.pem", "--token-file", tmp_path / "operator.token")
    assert (result["workers"], result["estimate"]) == (5, pytest.approx(expected))
