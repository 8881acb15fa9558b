"""The pod templates of a mesh on Kubernetes, less what depends on their own names."""

from __future__ import annotations

import math
from importlib import metadata
from typing import Any

from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.placement.devices import NEEDS_GPU_VARIABLE
from stagemesh.pipeline.spec import Pipeline, Stage
from stagemesh.wire.security import MESH_TOKEN_VARIABLE, TOKEN_VARIABLE
from stagemesh_coordinator.deploy import plan, takeover

Object = dict[str, Any]

_PERIOD_SECONDS = 5
# Clients are still sent to a coordinator until every node has heard that its pod is going.
_COORDINATOR_LINGERS = 5
# So a stage that is deleted at the same moment starts to drain later, and ends later.
_STAGE_LINGERS = _COORDINATOR_LINGERS + 10
_YEAR = 365 * 24 * 3600


class Pods:
    def __init__(self, pipeline: Pipeline, options: plan.Options, repository: str) -> None:
        self._pipeline = pipeline
        self._options = options
        self._repository = repository

    def coordinator(self, service: str) -> Object:
        """`service` is the one in front of the coordinators."""
        spec = self._spec(None, self._image("base"))
        container = spec["containers"][0]
        container["args"] += self._options.coordinator_flags()
        # Each process is one event loop, and gRPC's threads beside it.
        count = self._options.processes
        container["resources"] = {"requests": {"cpu": str(count), "memory": f"{512 * count}Mi"}}
        if claim := self._options.voices:
            mount(spec, "voices", plan.VOICES, persistentVolumeClaim={"claimName": claim})
        wanted = [f"{stage.name}={stage.replicas}" for stage in plan.placed_stages(self._pipeline)]
        may_serve = {"exec": {"command": ["python3", "-m", takeover.__name__, service, *wanted]}}
        # Restarting a coordinator would not hurry the stages that it waits for.
        container["startupProbe"] = _probe(may_serve, _YEAR) | {"timeoutSeconds": 30}
        return spec

    def stage(self, stage: Stage) -> Object:
        pipeline, image = self._pipeline, self._options.image(stage.name)
        if not image and (own := plan.own_code(pipeline, stage)):
            raise PipelineError(
                f"stage '{stage.name}' runs '{own[0]}', which stagemesh's images do not hold;"
                f" name an image that does with --image {stage.name}=IMAGE"
            )
        spec = self._spec(stage, image or self._image(plan.extra(pipeline, stage)))
        self._add_mounts(spec)
        container = spec["containers"][0]
        container["startupProbe"] = _probe({"grpc": {"port": plan.STAGE_PORT}}, plan.LOAD_SECONDS)
        container["resources"] = {"requests": {"cpu": "1"}}
        if plan.wants_gpu(pipeline, stage, self._options):
            container["resources"]["limits"] = {"nvidia.com/gpu": plan.gpu_count(stage)}
            if "auto" not in stage.devices:
                container["env"].append({"name": NEEDS_GPU_VARIABLE, "value": "1"})
            spec["tolerations"] = [{"key": "nvidia.com/gpu", "operator": "Exists"}]
            mount(spec, "shm", "/dev/shm", emptyDir={"medium": "Memory"})
        return spec

    def longest_stop(self) -> int:
        """The most seconds from a coordinator's deletion to its end."""
        return self._stop_seconds(_COORDINATOR_LINGERS)

    def _stop_seconds(self, lingers: int) -> int:
        return lingers + self._options.grace + plan.EXIT_SECONDS

    def _spec(self, stage: Stage | None, image: str) -> Object:
        port = plan.STAGE_PORT if stage else plan.COORDINATOR_PORT
        lingers = _STAGE_LINGERS if stage else _COORDINATOR_LINGERS
        # A stage may hold up its event loop for this long, and the mesh then fails its requests.
        patience = self._pipeline.limits.stall_timeout + 30 if stage else 60
        container = {
            "name": "stagemesh",
            "image": image,
            "command": ["stagemesh"],
            "args": plan.command(stage, self._options.grace),
            "env": self._environment(),
            "ports": [
                {"name": "grpc", "containerPort": port},
                {"name": "http", "containerPort": plan.HTTP_PORT},
            ],
            "readinessProbe": _probe({"grpc": {"port": port}}, 15),
            # Not gRPC's health, which also says no while a process drains or waits for a stage.
            "livenessProbe": _probe({"httpGet": {"path": "/healthz", "port": "http"}}, patience),
            "lifecycle": {"preStop": {"exec": {"command": ["sleep", str(lingers)]}}},
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
            },
        }
        return {
            "containers": [container],
            "terminationGracePeriodSeconds": self._stop_seconds(lingers),
            "automountServiceAccountToken": False,
            # A Service named vllm would set VLLM_PORT.
            "enableServiceLinks": False,
            "securityContext": {
                "runAsNonRoot": True,
                **dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), plan.USER),
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        }

    def _environment(self) -> list[Object]:
        secret = plan.dns_name(self._pipeline.name)
        secrets = dict.fromkeys([TOKEN_VARIABLE, MESH_TOKEN_VARIABLE])
        return [
            {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": name}}}
            if value is None
            else {"name": name, "value": value.replace("$", "$$")}
            for name, value in {**plan.ENVIRONMENT, **secrets, **self._options.environment}.items()
        ]

    def _add_mounts(self, spec: Object) -> None:
        for number, (claim, target, read_only) in enumerate(self._options.mounts):
            source = {"claimName": claim, "readOnly": read_only}
            mount(spec, f"claim-{number}", target, persistentVolumeClaim=source)
        if all(target != plan.CACHE for _, target, _ in self._options.mounts):
            mount(spec, "cache", plan.CACHE, emptyDir={})

    def _image(self, extra: str) -> str:
        return f"{self._repository}:{metadata.version('stagemesh')}-{extra}"


def _probe(action: Object, patience: float) -> Object:
    timing = dict.fromkeys(("periodSeconds", "timeoutSeconds"), _PERIOD_SECONDS)
    return {**action, **timing, "failureThreshold": math.ceil(patience / _PERIOD_SECONDS)}


def mount(spec: Object, name: str, path: str, **source: Any) -> None:
    spec.setdefault("volumes", []).append({"name": name, **source})
    spec["containers"][0].setdefault("volumeMounts", []).append({"name": name, "mountPath": path})
