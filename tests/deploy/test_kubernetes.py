"""`stagemesh deploy kubernetes`, and a coordinator that follows a headless Service's DNS."""

import asyncio
import dataclasses
import json
import re
import secrets
import socket
import subprocess

import pytest
import yaml

from containers import daemon, lacking, program, query, run
from meshes import cli, eventually, free_address, write_pipeline
from paths import ROOT
from released import released_env
from stagemesh.pipeline.load import load_pipeline, parse_pipeline
from stagemesh.pipeline.spec import Limits
from stagemesh.wire.security import Security
from stagemesh_coordinator.cli import main
from stagemesh_coordinator.deploy import kubernetes, plan
from stagemesh_coordinator.replicas import membership


@pytest.fixture
def manifests(capsys):
    def write(*words):
        assert main(["deploy", "kubernetes", *map(str, words)]) == 0
        return capsys.readouterr().out

    return write


def objects(text):
    found = yaml.safe_load_all(text)
    return {(e["kind"], e["metadata"]["name"]): e.get("spec") or e["data"] for e in found}


def unversioned(name):
    return re.sub(r"-[0-9a-f]{10}$", "", name)


def by_name(text, kind):
    return {unversioned(name): body for (of, name), body in objects(text).items() if of == kind}


def test_the_objects_fit_together(manifests):
    flags = ("--set=stages.think.devices=0,1", "--set=stages.speak.replicas=9", "--repository=my/m")
    text = manifests("voice", *flags)
    deployments = by_name(text, "Deployment")
    inside = parse_pipeline(by_name(text, "ConfigMap")["voice-coordinator"]["pipeline.yaml"])
    gpus = {}
    for name, stage in inside.stages.items():
        host, port = stage.addresses[0].split(":")
        service, pod = objects(text)["Service", host], deployments[unversioned(host)]["template"]
        [container] = pod["spec"]["containers"]
        assert service["clusterIP"] == "None" and service["publishNotReadyAddresses"]
        assert service["selector"] == pod["metadata"]["labels"]
        assert container["args"][2:4] == [name, f"--listen=0.0.0.0:{port}"]
        assert container["startupProbe"]["grpc"] == {"port": int(port)}
        gpus[name] = container["resources"].get("limits", {}).get("nvidia.com/gpu")
        needs_gpu = {"name": "STAGEMESH_NEEDS_GPU", "value": "1"} in container["env"]
        assert needs_gpu == (name == "think")
    assert gpus == {"listen": 1, "think": 2, "speak": None, "detect": None}
    assert {name: each.get("replicas") for name, each in deployments.items()} == {
        "voice-coordinator": 2,
        "voice-listen": None,
        "voice-think": None,
        "voice-speak": 9,
        "voice-detect": None,
    }
    scaled = list(by_name(text, "HorizontalPodAutoscaler"))
    assert scaled == ["voice-listen", "voice-think", "voice-detect"]
    [coordinator] = deployments["voice-coordinator"]["template"]["spec"]["containers"]
    assert coordinator["image"].startswith("my/m:") and coordinator["image"].endswith("-base")
    assert not by_name(text, "Secret")


def test_the_stages_that_lead_to_sound_scale_on_spare_capacity(manifests):
    [group] = yaml.safe_load((ROOT / "deploy/kubernetes/rules.yml").read_text())["groups"]
    [recorded] = [rule["record"] for rule in group["rules"]]

    def readers(*flags):
        scalers = by_name(manifests("voice", *flags), "HorizontalPodAutoscaler")
        return [
            name
            for name, scaler in scalers.items()
            if any(each["pods"]["metric"]["name"] == recorded for each in scaler["metrics"])
        ]

    assert readers() == ["voice-listen", "voice-think", "voice-speak"]
    assert readers("--set=limits.max_wait=") == []


def test_a_pod_answers_for_spare_capacity_as_far_as_it_is_busy():
    run(program("promtool"), "test", "rules", ROOT / "tests/data/autoscaling.yml")


def test_a_change_restarts_only_the_pods_that_read_it(manifests):
    before = by_name(manifests("voice"), "Deployment")
    after = by_name(manifests("voice", "--set=stages.think.params.temperature=0.1"), "Deployment")
    assert {name for name in before if before[name] != after[name]} == {
        "voice-coordinator",
        "voice-think",
    }


@pytest.mark.parametrize(
    ("flag", "changed"),
    [
        ("--set=stages.think.replicas=3", set()),
        ("--set=limits.max_sessions=9", set()),
        ("--set=limits.max_wait=5", set()),
        ("--image=speak=mine:2", {"speak"}),
        ("--set=edges.3.stream=false", {"think", "speak"}),
        ("--set=limits.max_buffer_mb=9", {"listen", "think", "speak", "detect"}),
    ],
)
def test_a_changed_stage_gets_new_objects_and_the_others_keep_their_pods(manifests, flag, changed):
    before, after = objects(manifests("voice")), objects(manifests("voice", flag))
    new = {unversioned(name) for kind, name in after.keys() - before.keys() if kind == "Deployment"}
    assert new == {f"voice-{stage}" for stage in changed}
    for kind, name in before.keys() & after.keys():
        if kind == "Deployment" and name != "voice-coordinator":
            assert before[kind, name]["template"] == after[kind, name]["template"]


def test_the_coordinators_take_voices_and_processes_and_no_stage_changes(manifests):
    before = by_name(manifests("voice"), "Deployment")
    after = by_name(manifests("voice", "--voices=ours", "--processes=3"), "Deployment")
    assert [name for name in after if after[name] != before[name]] == ["voice-coordinator"]
    pod = after["voice-coordinator"]["template"]["spec"]
    assert {"name": "voices", "persistentVolumeClaim": {"claimName": "ours"}} in pod["volumes"]
    assert {"name": "voices", "mountPath": "/voices"} in pod["containers"][0]["volumeMounts"]
    assert {"--voices=/voices", "--processes=3"} <= set(pod["containers"][0]["args"])
    assert pod["containers"][0]["resources"]["requests"] == {"cpu": "3", "memory": "1536Mi"}


def test_a_limit_of_a_later_release_is_no_new_version(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Later(Limits):
        added: int = 1

    def names(limits):
        pipeline = dataclasses.replace(load_pipeline("voice"), limits=limits)
        text = kubernetes.Manifests(pipeline, plan.Options({}, {}, [], 600), "r").text(2, 8)
        return [name for kind, name in objects(text) if kind == "Deployment"]

    before = names(Limits())
    monkeypatch.setattr(kubernetes, "Limits", Later)
    assert names(Later()) == before != names(Later(added=2))


def test_the_releases_stages_are_left_alone(manifests):
    old = objects(cli("deploy", "kubernetes", "voice", env=released_env()).stdout)
    new = objects(manifests("voice"))
    assert {name for _, name in old.keys() & new.keys()} == {"voice-coordinator"}
    coordinator = ("Deployment", "voice-coordinator")
    assert old[coordinator]["selector"] == new[coordinator]["selector"]  # It cannot be changed.
    for (kind, name), spec in new.items():
        if kind == "Deployment" and name != "voice-coordinator":
            labels = spec["template"]["metadata"]["labels"].items()
            assert not any(old[e]["selector"].items() <= labels for e in old if e[0] == "Service")


def test_stages_outlast_a_coordinator_that_is_deleted_with_them(manifests):
    times = {}
    for name, spec in by_name(manifests("voice", "--grace=77"), "Deployment").items():
        pod = spec["template"]["spec"]
        [container] = pod["containers"]
        assert "--grace=77" in container["args"]
        times[name] = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
        assert pod["terminationGracePeriodSeconds"] > times[name] + 77 + 10
    assert 0 < times.pop("voice-coordinator") < min(times.values())


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    etcd, apiserver, client = map(program, ("etcd", "kube-apiserver", "kubectl"))
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    store, peers, api = f"http://{free_address()}", f"http://{free_address()}", free_address()
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    run(program("openssl"), "genrsa", "-out", folder / "key.pem", 2048)
    etcd_flags = {
        "data-dir": folder / "etcd",
        "listen-client-urls": store,
        "advertise-client-urls": store,
        "listen-peer-urls": peers,
    }
    api_flags = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": api.split(":")[1],
        "cert-dir": folder,
        "token-auth-file": folder / "tokens.csv",
        "service-account-issuer": "test",
        "service-account-key-file": folder / "key.pem",
        "service-account-signing-key-file": folder / "key.pem",
        "service-cluster-ip-range": "10.96.0.0/24",
    }
    command = [client, "--kubeconfig=/dev/null", f"--server=https://{api}", f"--token={token}"]
    command += [f"--certificate-authority={folder}/apiserver.crt", f"--cache-dir={folder}/cache"]

    def call(*words, text=None):
        return subprocess.run([*command, *words], input=text, capture_output=True, text=True)

    with (
        daemon(folder / "etcd.log", etcd, *(f"--{k}={v}" for k, v in etcd_flags.items())),
        daemon(folder / "api.log", apiserver, *(f"--{k}={v}" for k, v in api_flags.items())),
    ):
        eventually(lambda: call("get", "namespace", "default").returncode == 0, 120)
        restricted = "pod-security.kubernetes.io/warn=restricted"
        assert call("label", "namespace", "default", restricted).returncode == 0
        call.access = {
            "api_server": f"https://{api}",
            "bearer_token": token,
            "tls_config": {"ca_file": f"{folder}/apiserver.crt"},
        }
        yield call


def test_a_real_api_server_accepts_the_objects(kubectl, manifests, tmp_path):
    names = ["coordinator", "A_b", "a-b", "x" * 63, "y", "on"]
    odd = write_pipeline(tmp_path, {n: {"output": "text"} for n in names}, name="3 é " + "n" * 99)
    flags = ("--image=mine:1", "--mount=models:/cache", "--mount=data:/data:ro", "--env=HF_TOKEN")
    apply = ("apply", "--validate=strict", "--warnings-as-errors", "--filename=-")
    for text in (manifests("voice"), manifests(odd, *flags, "--env=N=1e3", "--env=Y=y")):
        done = kubectl(*apply, text=text)
        assert done.returncode == 0, done.stderr
        assert done.stdout.count(" created\n") == len(list(yaml.safe_load_all(text)))
    upgrade = kubectl(*apply, text=manifests("voice", "--set=stages.think.model=other/model"))
    assert re.search(r"deployment.apps/voice-think-\w+ created", upgrade.stdout), upgrade.stderr
    assert "deployment.apps/voice-coordinator configured" in upgrade.stdout
    # It does check: a misspelt field and a privilege are both refused.
    for right, wrong in (("startupProbe", "startProbe"), ("Escalation: false", "Escalation: true")):
        assert kubectl(*apply, text=manifests("voice").replace(right, wrong)).returncode


def test_prometheus_finds_and_labels_a_pod(kubectl, manifests, tmp_path):
    """No kubelet runs, so the pod is only a record, and its port is that of Prometheus itself."""
    prometheus, address = program("prometheus"), free_address()
    pod = by_name(manifests("voice"), "Deployment")["voice-think"]["template"]
    pod["metadata"]["name"] = "think-0"
    pod["spec"]["containers"][0]["ports"][1]["containerPort"] = int(address.split(":")[1])
    status = json.dumps({"status": {"podIP": "127.0.0.1"}})
    for done in (
        kubectl("create", "serviceaccount", "default"),
        kubectl("create", "-f-", text=json.dumps({"apiVersion": "v1", "kind": "Pod", **pod})),
        kubectl("patch", "pod", "think-0", "--subresource=status", "--type=merge", "-p", status),
    ):
        assert done.returncode == 0, done.stderr
    config = yaml.safe_load((ROOT / "deploy/kubernetes/prometheus.yml").read_text())
    [job] = config["scrape_configs"]
    job.update(scrape_interval="1s", authorization={"credentials": "unread"})
    job["kubernetes_sd_configs"][0].update(kubectl.access, namespaces={"names": ["default"]})
    (tmp_path / "config.yml").write_text(yaml.safe_dump(config))
    flags = [f"--config.file={tmp_path}/config.yml", f"--storage.tsdb.path={tmp_path}/data"]
    with daemon(tmp_path / "log", prometheus, *flags, f"--web.listen-address={address}") as process:
        eventually(lambda: process.poll() or query(address, "up == 1"), 90)
        if "kubernetes_sd_configs not found" in (tmp_path / "log").read_text():
            lacking("this Prometheus was built without Kubernetes discovery")
        [(labels, _)] = query(address, "up")
    expected = {"pipeline": "voice", "stage": "think", "namespace": "default", "pod": "think-0"}
    assert labels == {"__name__": "up", "job": "stagemesh", "instance": address, **expected}


def test_membership_follows_dns(tmp_path, monkeypatch):
    """test_compose.py does the same with Docker's DNS and real replicas."""
    monkeypatch.setattr(membership, "_DNS_SECONDS", 0.01)
    answer = []

    def resolve(host, port, **_):
        assert host == "pods"
        if not answer:
            raise socket.gaierror(socket.EAI_AGAIN, "DNS is down")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (each, port)) for each in answer]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    pipeline = load_pipeline(write_pipeline(tmp_path, {"a": {"output": "text"}}))
    port = free_address().split(":")[1]

    async def scenario():
        members = membership.Membership(pipeline, Security(mesh_token="m"))
        following = asyncio.create_task(members.follow("a", [f"pods:{port}"]))
        for now, expected in (([1], [1]), ([1, 2, 3], [1, 2, 3]), ([], [1, 2, 3]), ([3], [3])):
            answer[:] = [f"127.0.0.{last}" for last in now]
            await asyncio.sleep(0.1)
            addresses = [f"127.0.0.{last}:{port}" for last in expected]
            async with asyncio.timeout(30):
                while sorted(replica.address for replica in members.all()) != addresses:
                    await asyncio.sleep(0.01)
        following.cancel()
        await members.close()

    asyncio.run(scenario())
