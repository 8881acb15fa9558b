"""A mesh as Kubernetes objects.

Each version of a stage has objects of its own, named after a digest of its pods, and a coordinator
knows only its own version's Services. So applying new objects touches no pod that an old
coordinator uses, and no request can cross from one version to another.
"""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from stagemesh.pipeline.dump import dump_pipeline
from stagemesh.pipeline.fingerprint import fingerprint
from stagemesh.pipeline.spec import Limits, Pipeline, Stage
from stagemesh_coordinator.deploy import plan
from stagemesh_coordinator.deploy.pods import Object, Pods, mount
from stagemesh_coordinator.mesh.routes import onward

# Per replica. A request that waits now and then is what fills a batch.
_TOLERATED_QUEUE = "4"
# The share of the capacity for listeners that is in use, times the share of its time that the
# replica's engines are busy. deploy/kubernetes/rules.yml records it.
_PLAYBACK_LOAD, _TOLERATED_LOAD = "stagemesh_worker_playback_load", "700m"
# No stage reads these, so changing them loads no model again.
_COORDINATORS_LIMITS = ("max_sessions", "session_timeout", "session_idle_timeout", "max_wait")
_VERSION = "stagemesh/version"
_LONGEST_NAME = 63
_KINDS = (
    "core/v1/ConfigMap",
    "core/v1/Service",
    "apps/v1/Deployment",
    "policy/v1/PodDisruptionBudget",
    "autoscaling/v2/HorizontalPodAutoscaler",
)
_UPGRADE = """\
# To upgrade a running mesh, save this as $file and run the commands below. The first starts what
# has changed beside the old, and the last removes the old once no coordinator needs it.
#
#   kubectl apply -f "$file" &&
#   kubectl rollout status deployment/{coordinator} &&
#   kubectl wait pod --for=delete --timeout={seconds}s \\
#     -l '{ours},app.kubernetes.io/component=coordinator,{version}' &&
#   kubectl apply -f "$file" --prune -l {ours} \\
#     {kinds}
"""


class Manifests:
    def __init__(self, pipeline: Pipeline, options: plan.Options, repository: str) -> None:
        self._pipeline = pipeline
        self._pods = Pods(pipeline, options, repository)
        self._name = plan.dns_name(pipeline.name)
        self._stages = plan.placed_stages(pipeline)
        self._hosts = plan.host_names(self._stages)
        self._versions = {stage.name: self._version(stage) for stage in self._stages}
        services = {stage.name: self._names(stage)["name"] for stage in self._stages}
        self._file = dump_pipeline(plan.in_containers(pipeline, services))

    def text(self, coordinators: int, max_replicas: int) -> str:
        service = f"{self._name}-coordinator"
        pod = self._pods.coordinator(service)
        version = _digest(pod, self._file)
        objects = self._coordinator(service, pod, version, coordinators)
        for stage in self._stages:
            objects += self._stage(stage, max_replicas)
        steps = _UPGRADE.format(
            coordinator=service,
            seconds=2 * self._pods.longest_stop(),
            ours=f"app.kubernetes.io/name=stagemesh,app.kubernetes.io/instance={self._name}",
            version=f"{_VERSION}!={version}",
            kinds=" \\\n#     ".join(f"--prune-allowlist={kind}" for kind in _KINDS),
        )
        return steps + plan.to_yaml(*objects)

    def _version(self, stage: Stage) -> str:
        """Covers all that would restart the stage's pods: a new image is a new version too."""
        # A limit counts only when it is set, so that one which a later release adds does not.
        limits = {
            key: value
            for key, value in dataclasses.asdict(self._pipeline.limits).items()
            if value != getattr(Limits(), key) and key not in _COORDINATORS_LIMITS
        }
        meaning = fingerprint(self._pipeline, stage.name)
        parts = [self._pods.stage(stage), self._pipeline.name, meaning, stage.engine, limits]
        return _digest(*parts) if stage.cpu_weights == "float" else _digest(*parts, "int8")

    def _names(self, stage: Stage) -> Object:
        host, suffix = self._hosts[stage.name], f"-{self._versions[stage.name]}"
        stem = f"{self._name}-{host}"[: _LONGEST_NAME - len(suffix)].rstrip("-")
        # In the component too, or the objects of release 0.1.0 would select these pods as theirs.
        labels = self._labels(host + suffix) | {"stagemesh/stage": host}
        return {"name": stem + suffix, "labels": labels}

    def _coordinator(self, name: str, pod: Object, version: str, replicas: int) -> list[Object]:
        labels = self._labels("coordinator")
        names = {"name": name, "labels": labels}
        file = f"{name[: _LONGEST_NAME - len(version) - 1]}-{version}"
        template = self._template(pod, labels, file, {})
        template["metadata"]["labels"] = labels | {_VERSION: version}
        ports = [
            {"name": "grpc", "port": plan.COORDINATOR_PORT},
            {"name": "http", "port": plan.HTTP_PORT},
        ]
        return [
            self._config_map({"name": file, "labels": labels}),
            *_deployment(names, template, replicas),
            _object("v1", "Service", names, spec={"selector": labels, "ports": ports}),
        ]

    def _stage(self, stage: Stage, max_replicas: int) -> list[Object]:
        names = self._names(stage)
        notes = {"stagemesh/stage": stage.name}
        template = self._template(self._pods.stage(stage), names["labels"], names["name"], notes)
        service = {
            "clusterIP": "None",
            # A coordinator hears a replica's state over its link, sooner than from a probe. And one
            # that misses a probe because it is busy must not leave DNS, which would drain it.
            "publishNotReadyAddresses": True,
            "selector": names["labels"],
            "ports": [{"name": "grpc", "port": plan.STAGE_PORT}],
        }
        scales = max_replicas > stage.replicas
        return [
            self._config_map(names),
            # With a count of its own, every `kubectl apply` would undo the scaling.
            *_deployment(names, template, None if scales else stage.replicas),
            _object("v1", "Service", names, spec=service),
            *([self._autoscaler(stage, max_replicas)] if scales else []),
        ]

    def _config_map(self, names: Object) -> Object:
        """Each version has its own, so that an old pod which restarts is still the old version."""
        return _object("v1", "ConfigMap", names, data={"pipeline.yaml": self._file})

    def _template(self, spec: Object, labels: Object, file: str, notes: Object) -> Object:
        mount(spec, "pipeline", plan.PIPELINE_FILE.rpartition("/")[0], configMap={"name": file})
        spread = {
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": labels},
        }
        notes = {"stagemesh/pipeline": self._pipeline.name, **notes}
        return {
            "metadata": {"labels": labels, "annotations": notes},
            "spec": spec | {"topologySpreadConstraints": [spread]},
        }

    def _autoscaler(self, stage: Stage, most: int) -> Object:
        names = self._names(stage)
        metrics = [_pod_metric("stagemesh_worker_requests_waiting", _TOLERATED_QUEUE)]
        # The gate keeps queues short, so they no longer show that callers are turned away.
        if self._pipeline.limits.max_wait is not None and _leads_to_sound(self._pipeline, stage):
            metrics.append(_pod_metric(_PLAYBACK_LOAD, _TOLERATED_LOAD))
        # An empty queue does not say how many replicas are spare, so they go few at a time.
        step = {"type": "Percent", "value": 10, "periodSeconds": 300}
        target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": names["name"]}
        spec = {
            "scaleTargetRef": target,
            "minReplicas": stage.replicas,
            "maxReplicas": most,
            "metrics": metrics,
            "behavior": {"scaleDown": {"stabilizationWindowSeconds": 600, "policies": [step]}},
        }
        return _object("autoscaling/v2", "HorizontalPodAutoscaler", names, spec=spec)

    def _labels(self, component: str) -> dict[str, str]:
        labels = {"name": "stagemesh", "instance": self._name, "component": component}
        return {f"app.kubernetes.io/{key}": value for key, value in labels.items()}


def _digest(*parts: Any) -> str:
    return plan.digest(json.dumps(parts, sort_keys=True))[:10]


def _object(version: str, kind: str, names: Object, **body: Any) -> Object:
    return {"apiVersion": version, "kind": kind, "metadata": names, **body}


def _deployment(names: Object, template: Object, replicas: int | None) -> list[Object]:
    selector = {"matchLabels": names["labels"]}
    spec = {
        **({"replicas": replicas} if replicas else {}),
        "selector": selector,
        "strategy": {"rollingUpdate": {"maxUnavailable": 0, "maxSurge": "25%"}},
        "progressDeadlineSeconds": 2 * plan.LOAD_SECONDS,
        "template": template,
    }
    budget = {"selector": selector, "maxUnavailable": "25%"}
    return [
        _object("apps/v1", "Deployment", names, spec=spec),
        _object("policy/v1", "PodDisruptionBudget", names, spec=budget),
    ]


def _leads_to_sound(pipeline: Pipeline, stage: Stage) -> bool:
    return any(pipeline.stages[name].output == "audio" for name in onward(pipeline, stage.name))


def _pod_metric(name: str, average: str) -> Object:
    target = {"type": "AverageValue", "averageValue": average}
    return {"type": "Pods", "pods": {"metric": {"name": name}, "target": target}}
