"""A mesh as Kubernetes objects."""

from __future__ import annotations

import math
from importlib import metadata
from typing import Any

from stagemesh.pipeline.dump import dump_pipeline
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.fingerprint import fingerprint
from stagemesh.pipeline.placement.devices import NEEDS_GPU_VARIABLE
from stagemesh.pipeline.spec import Pipeline, Stage
from stagemesh.wire.security import MESH_TOKEN_VARIABLE, TOKEN_VARIABLE
from stagemesh_coordinator.deploy import plan
from stagemesh_coordinator.mesh.routes import onward

Object = dict[str, Any]

_PERIOD_SECONDS = 5
# Per replica. A request that waits now and then is what fills a batch.
_TOLERATED_QUEUE = "4"
# The share of the capacity for listeners that is in use, times the share of its time that the
# replica's engines are busy. deploy/kubernetes/rules.yml records it.
_PLAYBACK_LOAD, _TOLERATED_LOAD = "stagemesh_worker_playback_load", "700m"


class Manifests:
    def __init__(self, pipeline: Pipeline, options: plan.Options, repository: str) -> None:
        self._pipeline = pipeline
        self._options = options
        self._repository = repository
        self._name = plan.dns_name(pipeline.name)
        self._stages = plan.placed_stages(pipeline)
        self._hosts = plan.host_names(self._stages)
        services = {stage: f"{self._name}-{host}" for stage, host in self._hosts.items()}
        self._file = dump_pipeline(plan.in_containers(pipeline, services))

    def objects(self, coordinators: int, max_replicas: int) -> list[Object]:
        file = self._object("v1", "ConfigMap", "coordinator", data={"pipeline.yaml": self._file})
        file["metadata"]["name"] = f"{self._name}-pipeline"
        objects = [file, *self._coordinator(coordinators)]
        for stage in self._stages:
            objects += self._stage(stage, max_replicas)
        return objects

    def _coordinator(self, replicas: int) -> list[Object]:
        pod = self._pod(None, self._image("base"), plan.digest(self._file))
        container = pod["spec"]["containers"][0]
        # One event loop, and gRPC's threads beside it.
        container["resources"] = {"requests": {"cpu": "1", "memory": "512Mi"}}
        # Clients are still sent here until every node has heard that the pod is going.
        container["lifecycle"] = {"preStop": {"exec": {"command": ["sleep", "5"]}}}
        ports = [
            {"name": "grpc", "port": plan.COORDINATOR_PORT},
            {"name": "http", "port": plan.HTTP_PORT},
        ]
        service = {"selector": self._labels("coordinator"), "ports": ports}
        return [
            *self._deployment("coordinator", pod, replicas),
            self._object("v1", "Service", "coordinator", spec=service),
        ]

    def _stage(self, stage: Stage, max_replicas: int) -> list[Object]:
        pipeline, host = self._pipeline, self._hosts[stage.name]
        image = self._options.image(stage.name)
        if not image and (own := plan.own_code(pipeline, stage)):
            raise PipelineError(
                f"stage '{stage.name}' runs '{own[0]}', which stagemesh's images do not hold;"
                f" name an image that does with --image {stage.name}=IMAGE"
            )
        reads = f"{fingerprint(pipeline, stage.name)} {stage.engine} {pipeline.limits}"
        image = image or self._image(plan.extra(pipeline, stage))
        pod = self._pod(stage, image, plan.digest(reads))
        self._add_mounts(pod["spec"])
        container = pod["spec"]["containers"][0]
        container["startupProbe"] = _probe({"grpc": {"port": plan.STAGE_PORT}}, plan.LOAD_SECONDS)
        container["resources"] = {"requests": {"cpu": "1"}}
        if plan.wants_gpu(pipeline, stage, self._options):
            container["resources"]["limits"] = {"nvidia.com/gpu": plan.gpu_count(stage)}
            if "auto" not in stage.devices:
                container["env"].append({"name": NEEDS_GPU_VARIABLE, "value": "1"})
            pod["spec"]["tolerations"] = [{"key": "nvidia.com/gpu", "operator": "Exists"}]
            _mount(pod["spec"], "shm", "/dev/shm", emptyDir={"medium": "Memory"})
        service = {
            "clusterIP": "None",
            # A coordinator hears a replica's state over its link, sooner than from a probe. And one
            # that misses a probe because it is busy must not leave DNS, which would drain it.
            "publishNotReadyAddresses": True,
            "selector": self._labels(host),
            "ports": [{"name": "grpc", "port": plan.STAGE_PORT}],
        }
        scales = max_replicas > stage.replicas
        return [
            # With a count of its own, every `kubectl apply` would undo the scaling.
            *self._deployment(host, pod, None if scales else stage.replicas),
            self._object("v1", "Service", host, spec=service),
            *([self._autoscaler(stage, max_replicas)] if scales else []),
        ]

    def _pod(self, stage: Stage | None, image: str, revision: str) -> Object:
        """`revision` changes when the pod has to restart to read the pipeline again."""
        port = plan.STAGE_PORT if stage else plan.COORDINATOR_PORT
        labels = self._labels(self._hosts[stage.name] if stage else "coordinator")
        # A stage may hold up its event loop for this long, and the mesh then fails its requests.
        patience = self._pipeline.limits.stall_timeout + 30 if stage else 60
        container = {
            "name": "stagemesh",
            "image": image,
            "command": ["stagemesh"],
            "args": plan.command(stage),
            "env": self._environment(),
            "ports": [
                {"name": "grpc", "containerPort": port},
                {"name": "http", "containerPort": plan.HTTP_PORT},
            ],
            "readinessProbe": _probe({"grpc": {"port": port}}, 15),
            # Not gRPC's health, which also says no while a process drains or waits for a stage.
            "livenessProbe": _probe({"httpGet": {"path": "/healthz", "port": "http"}}, patience),
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
            },
        }
        spread = {
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": labels},
        }
        spec = {
            "containers": [container],
            "terminationGracePeriodSeconds": plan.STOP_SECONDS,
            "automountServiceAccountToken": False,
            # A Service named vllm would set VLLM_PORT.
            "enableServiceLinks": False,
            "securityContext": {
                "runAsNonRoot": True,
                **dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), plan.USER),
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "topologySpreadConstraints": [spread],
        }
        folder = plan.PIPELINE_FILE.rpartition("/")[0]
        _mount(spec, "pipeline", folder, configMap={"name": f"{self._name}-pipeline"})
        notes = {"stagemesh/revision": revision, "stagemesh/pipeline": self._pipeline.name}
        notes |= {"stagemesh/stage": stage.name} if stage else {}
        return {"metadata": {"labels": labels, "annotations": notes}, "spec": spec}

    def _environment(self) -> list[Object]:
        secrets = dict.fromkeys([TOKEN_VARIABLE, MESH_TOKEN_VARIABLE])
        return [
            {"name": name, "valueFrom": {"secretKeyRef": {"name": self._name, "key": name}}}
            if value is None
            else {"name": name, "value": value.replace("$", "$$")}
            for name, value in {**plan.ENVIRONMENT, **secrets, **self._options.environment}.items()
        ]

    def _add_mounts(self, spec: Object) -> None:
        for number, (claim, target, read_only) in enumerate(self._options.mounts):
            source = {"claimName": claim, "readOnly": read_only}
            _mount(spec, f"claim-{number}", target, persistentVolumeClaim=source)
        if all(target != plan.CACHE for _, target, _ in self._options.mounts):
            _mount(spec, "cache", plan.CACHE, emptyDir={})

    def _deployment(self, host: str, pod: Object, replicas: int | None) -> list[Object]:
        selector = {"matchLabels": self._labels(host)}
        spec = {
            **({"replicas": replicas} if replicas else {}),
            "selector": selector,
            "strategy": {"rollingUpdate": {"maxUnavailable": 0, "maxSurge": "25%"}},
            "progressDeadlineSeconds": 2 * plan.LOAD_SECONDS,
            "template": pod,
        }
        budget = {"selector": selector, "maxUnavailable": "25%"}
        return [
            self._object("apps/v1", "Deployment", host, spec=spec),
            self._object("policy/v1", "PodDisruptionBudget", host, spec=budget),
        ]

    def _autoscaler(self, stage: Stage, most: int) -> Object:
        host = self._hosts[stage.name]
        metrics = [_pod_metric("stagemesh_worker_requests_waiting", _TOLERATED_QUEUE)]
        # The gate keeps queues short, so they no longer show that callers are turned away.
        if self._pipeline.limits.max_wait is not None and _leads_to_sound(self._pipeline, stage):
            metrics.append(_pod_metric(_PLAYBACK_LOAD, _TOLERATED_LOAD))
        # An empty queue does not say how many replicas are spare, so they go few at a time.
        step = {"type": "Percent", "value": 10, "periodSeconds": 300}
        target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": f"{self._name}-{host}"}
        spec = {
            "scaleTargetRef": target,
            "minReplicas": stage.replicas,
            "maxReplicas": most,
            "metrics": metrics,
            "behavior": {"scaleDown": {"stabilizationWindowSeconds": 600, "policies": [step]}},
        }
        return self._object("autoscaling/v2", "HorizontalPodAutoscaler", host, spec=spec)

    def _image(self, extra: str) -> str:
        return f"{self._repository}:{metadata.version('stagemesh')}-{extra}"

    def _labels(self, host: str) -> dict[str, str]:
        labels = {"name": "stagemesh", "instance": self._name, "component": host}
        return {f"app.kubernetes.io/{key}": value for key, value in labels.items()}

    def _object(self, version: str, kind: str, host: str, **body: Any) -> Object:
        about = {"name": f"{self._name}-{host}", "labels": self._labels(host)}
        return {"apiVersion": version, "kind": kind, "metadata": about, **body}


def _leads_to_sound(pipeline: Pipeline, stage: Stage) -> bool:
    return any(pipeline.stages[name].output == "audio" for name in onward(pipeline, stage.name))


def _pod_metric(name: str, average: str) -> Object:
    target = {"type": "AverageValue", "averageValue": average}
    return {"type": "Pods", "pods": {"metric": {"name": name}, "target": target}}


def _probe(action: Object, patience: float) -> Object:
    timing = dict.fromkeys(("periodSeconds", "timeoutSeconds"), _PERIOD_SECONDS)
    return {**action, **timing, "failureThreshold": math.ceil(patience / _PERIOD_SECONDS)}


def _mount(spec: Object, name: str, path: str, **source: Any) -> None:
    spec.setdefault("volumes", []).append({"name": name, **source})
    spec["containers"][0].setdefault("volumeMounts", []).append({"name": name, "mountPath": path})
