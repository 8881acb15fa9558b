"""A real Kubernetes of one node, which shares no network, mounts or processes with this machine."""

import contextlib
import json
import os
import secrets
import subprocess
import tempfile
from pathlib import Path

import pytest

from containers import BASE_IMAGE, lacking, program, run
from meshes import eventually
from paths import SUPPORT

# These exist only in the cluster's own network namespace.
NODE, PODS, SERVICES = "10.244.0.1", "10.244.0.0/24", "10.96.0.0/24"
_CNI = Path("/usr/lib/cni")
_PAUSE = "localhost/stagemesh-test-pause:1"
_PROGRAMS = ("etcd", "containerd", "runc", "coredns", "kubelet", "kube-proxy", "kubectl", "ip")
_NAMESPACES = ("--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup")

_CONTAINERD = """
version = 2
root = "{folder}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
disable_apparmor = true
restrict_oom_score_adj = true
cni = {{bin_dir = "{cni}", conf_dir = "{folder}/cni"}}
"""
# With no `forward`, it asks no other server. The cache is as in a usual cluster.
_COREFILE = """
cluster.local {{
    bind {node}
    kubernetes {{
        kubeconfig {folder}/kubeconfig test
    }}
    cache 30
}}
"""


def _files(folder):
    token = secrets.token_hex()
    server = {"server": f"https://{NODE}:6443", "certificate-authority": f"{folder}/apiserver.crt"}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "enableServer": False,
        "clusterDNS": [NODE],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "failCgroupV1": False,
        "protectKernelDefaults": True,
        "oomScoreAdj": 0,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "0%"},
        "localStorageCapacityIsolation": False,
        "volumePluginDir": f"{folder}/volume-plugins",
    }
    addresses = {"type": "host-local", "subnet": PODS, "routes": [{"dst": SERVICES, "gw": NODE}]}
    bridge = {"type": "bridge", "bridge": "pods", "isGateway": True, "ipam": addresses}
    network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}
    return {
        "tokens.csv": f"{token},test,test,system:masters\n",
        "kubeconfig": json.dumps(kubeconfig),
        "kubelet.json": json.dumps(kubelet),
        "cni/pods.conflist": json.dumps(network),
        "containerd.toml": _CONTAINERD.format(folder=folder, pause=_PAUSE, cni=_CNI),
        "Corefile": _COREFILE.format(folder=folder, node=NODE),
    }


@contextlib.contextmanager
def _cgroups():
    """By controller, a new group below our own. The cluster takes those for the roots."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    name = f"stagemesh-test-{secrets.token_hex(4)}"
    groups = {
        controller: Path("/sys/fs/cgroup", controller.removeprefix("name="), own[1:], name)
        for _, controller, own in lines
        if controller
    }
    if not groups:
        pytest.skip("the test cluster can be confined only with cgroup v1")

    def is_removed(group):
        with contextlib.suppress(OSError):  # Its last processes are still exiting.
            for below, _, _ in os.walk(group, topdown=False):
                os.rmdir(below)
        return not group.exists()

    try:
        for controller, group in groups.items():
            group.mkdir()
            for key in ("cpuset.cpus", "cpuset.mems") if controller == "cpuset" else ():
                (group / key).write_text((group.parent / key).read_text())
        yield groups
    finally:
        eventually(lambda: all(map(is_removed, groups.values())), 60)


class Cluster:
    def __init__(self, folder, pid, environment):
        self.folder = folder
        self.environment = environment
        # Put before a command, this runs it in the cluster's network.
        self.inside = ["nsenter", f"--target={pid}", "--net", "--mount", f"--wdns={folder}"]

    def run(self, *command, **options):
        return run(*self.inside, *command, env=self.environment, **options)

    def kubectl(self, *words, **options):
        return self.run("kubectl", *words, **options)

    def get(self, kind, *flags):
        return json.loads(self.kubectl("get", kind, "--output=json", *flags))["items"]

    def load(self, *images):
        """From Docker. An image that is named `localhost/...` is never looked for elsewhere."""
        archive = self.folder / "images.tar"
        run("docker", "save", "--output", archive, *images)
        self.run("ctr", "--namespace=k8s.io", "images", "import", archive)
        archive.unlink()

    def report(self):
        print(self.kubectl("get", "pods,deployments", "--output=wide"))
        print(self.kubectl("get", "events", "--field-selector=type=Warning"))
        print(self.run("sh", "-c", "tail -n 15 /var/log/pods/*/*/*.log || true"))


@contextlib.contextmanager
def built(image, context, *flags, **options):
    run("docker", "build", "--tag", image, *flags, context, **options)
    try:
        yield image
    finally:
        run("docker", "rmi", image)


@contextlib.contextmanager
def cluster():
    """It needs the image that `containers.make_base_image` makes."""
    if os.geteuid() or not (_CNI / "bridge").exists():
        lacking("a cluster needs root, and the package containernetworking-plugins")
    path = dict.fromkeys(os.path.dirname(program(name)) for name in _PROGRAMS)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cluster-")))
        groups = stack.enter_context(_cgroups())
        for name, text in _files(folder).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
        run(program("openssl"), "genrsa", "-out", folder / "key.pem", 2048)
        environment = {
            "PATH": os.pathsep.join([*path, "/usr/sbin", "/usr/bin"]),
            "HOME": str(folder),
            "KUBECONFIG": f"{folder}/kubeconfig",
            "NODE": NODE,
            "SERVICES": SERVICES,
        }
        join = "".join(f"echo $$ >{group}/cgroup.procs && " for group in groups.values())
        unshare = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
        command = ["sh", "-c", join + 'exec "$@"', "-", *unshare, SUPPORT / "cluster_node.sh"]
        # Leaving this block closes its input, and waits for it.
        node = stack.enter_context(
            subprocess.Popen(
                [*command, *groups], stdin=subprocess.PIPE, cwd=folder, env=environment
            )
        )
        try:
            eventually(lambda: node.poll() is not None or (folder / "started").exists(), 180)
            assert node.poll() is None, "the node could not be set up"
            running = Cluster(folder, node.pid, environment)
            assert "default" not in running.run("ip", "route")
            pause = f'FROM {BASE_IMAGE}\nUSER 65535\nENTRYPOINT ["sleep", "infinity"]'
            with built(_PAUSE, folder / "cni", "--file=-", input=pause):
                running.load(_PAUSE)
            running.kubectl("wait", "node/node", "--for=create", "--timeout=120s")
            running.kubectl("wait", "node/node", "--for=condition=Ready", "--timeout=120s")
        except BaseException:
            print(run("sh", "-c", "tail -n 10 *.log || true", cwd=folder))
            raise
        yield running
