"""The files of a Docker Compose project."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from pathlib import Path
from typing import Any

from stagemesh.pipeline.dump import dump_pipeline
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.placement.gpu_memory import Tenant, gpu_indices
from stagemesh.pipeline.spec import Pipeline, Stage
from stagemesh.wire.security import MESH_TOKEN_VARIABLE, TOKEN_VARIABLE
from stagemesh_coordinator.deploy import plan, tokens
from stagemesh_coordinator.deploy.dashboard import dashboard_json
from stagemesh_coordinator.deploy.folder import HEADER, STATIC, source_folder
from stagemesh_coordinator.deploy.gpu_sharing import Sharer, sharing

Service = dict[str, Any]

_DASHBOARD = "grafana/dashboard.json"
# Files under deploy/, and where their containers read them.
_PROMETHEUS = {
    "prometheus/prometheus.yml": "/etc/prometheus/prometheus.yml",
    "prometheus/alerts.yml": "/etc/prometheus/alerts.yml",
}
_GRAFANA = {
    "grafana/datasource.yml": "/etc/grafana/provisioning/datasources/stagemesh.yml",
    "grafana/provider.yml": "/etc/grafana/provisioning/dashboards/stagemesh.yml",
    _DASHBOARD: "/etc/grafana/dashboards/stagemesh.json",
}
_CLIENT_VOLUME = f"client-token:{tokens.CLIENT_TOKEN.parent}"
_MESH_VOLUME = f"mesh-token:{tokens.MESH_TOKEN.parent}"
_CACHE_VOLUME = f"cache:{plan.CACHE}"
_CONFINED = {"cap_drop": ["ALL"], "security_opt": ["no-new-privileges:true"]}
_IS_READY = (
    f"import http.client as h; c = h.HTTPConnection('127.0.0.1', {plan.HTTP_PORT}); "
    "c.request('GET', '/readyz'); assert c.getresponse().status == 200"
)


def project(pipeline: Pipeline, options: plan.Options, out: Path) -> dict[str, str]:
    """Texts by their paths in `out`."""
    context = _path(source_folder(out), out)
    stages = plan.placed_stages(pipeline)
    hosts = plan.host_names(stages)
    inside = plan.in_containers(pipeline, hosts)
    services = {"tokens": _tokens(context), "coordinator": _coordinator(options, out)}
    with_gpus = {}
    on_gpus: dict[str, Sharer] = {}
    for stage in stages:
        host = hosts[stage.name]
        service = _stage(pipeline, stage, options, out)
        if not options.image(stage.name) and (extra := plan.extra(pipeline, stage)) != "base":
            services[f"image.{extra}"] = _builder(context, extra)
            service["depends_on"] = _after("tokens", f"image.{extra}")
        if checkpoint := plan.local_checkpoint(pipeline, stage):
            model = _mount_checkpoint(service, checkpoint, out)
            inside.stages[stage.name] = dataclasses.replace(inside.stages[stage.name], model=model)
        # A service's containers share their GPUs, so each choice of GPUs is a service.
        for number, (devices, replicas) in enumerate(Counter(stage.devices).items()):
            name = f"{host}.{number}" if number else host
            services[name] = dict(service)
            if number:
                services[name]["networks"] = {"default": {"aliases": [host]}}
            if replicas > 1:
                services[name]["deploy"] = {"replicas": replicas}
            if plan.wants_gpu(pipeline, stage, options):
                with_gpus[name] = _gpus(host, devices)
                # Of our images only `vllm` has it, and another's may.
                has_vllm = bool(options.image(stage.name))
                on_gpus[name] = Sharer(
                    Tenant(pipeline, stage.name, False, has_vllm), devices, replicas
                )
    for name, more in sharing(on_gpus).items():
        with_gpus[name] |= more
    document = {
        "name": f"stagemesh-{plan.dns_name(pipeline.name)}",
        "services": {**services, "prometheus": _prometheus(), "grafana": _grafana()},
        "volumes": {name: {} for name in ("cache", "client-token", "mesh-token", "metrics")},
    }
    static = [name for name in (*_PROMETHEUS, *_GRAFANA) if name != _DASHBOARD]
    return {
        "docker-compose.yml": HEADER + plan.to_yaml(document),
        "docker-compose.gpu.yml": HEADER + plan.to_yaml({"services": with_gpus}),
        "deploy/pipeline.yaml": HEADER + dump_pipeline(inside),
        f"deploy/{_DASHBOARD}": dashboard_json(),
        **{f"deploy/{name}": (STATIC / name).read_text("utf-8") for name in static},
    }


def _our_image(extra: str) -> Service:
    # Never pulled: in a registry the name would be a stranger's.
    return {"image": f"${{COMPOSE_PROJECT_NAME}}-{extra}", "pull_policy": "never"}


def _builder(context: str, extra: str) -> Service:
    """A service that is only there so that its image is built once, however many stages use it."""
    arguments: dict[str, str | None] = {
        "BASE_IMAGE": "${STAGEMESH_BASE_IMAGE:-python:3.11-slim}",
        "EXTRA": extra,
    }
    if extra in ("models", "diffusion"):
        arguments["UV_TORCH_BACKEND"] = None  # From the environment, if it is set there.
    build = {"context": context, "dockerfile": "deploy/Dockerfile", "args": arguments}
    run = {"entrypoint": ["true"], "network_mode": "none", **_CONFINED}
    return {**_our_image(extra), "build": build, **run}


def _tokens(context: str) -> Service:
    return {
        **_builder(context, "base"),
        "entrypoint": ["python3", "-m", tokens.__name__],
        "environment": [TOKEN_VARIABLE, MESH_TOKEN_VARIABLE],
        # The cache too: the first image that mounts a volume decides who owns it.
        "volumes": [_CLIENT_VOLUME, _MESH_VOLUME, _CACHE_VOLUME],
    }


def _after(*services: str) -> dict[str, Any]:
    return {name: {"condition": "service_completed_successfully"} for name in services}


def _process(stage: Stage | None, environment: dict[str, str | None], grace: int) -> Service:
    files = [f"--token-file={tokens.CLIENT_TOKEN}", f"--mesh-token-file={tokens.MESH_TOKEN}"]
    return {
        "entrypoint": ["stagemesh"],
        "command": [*plan.command(stage, grace), *files],
        "environment": [
            name if value is None else f"{name}={_literal(value)}"
            for name, value in {**plan.ENVIRONMENT, **environment}.items()
        ],
        "volumes": [
            *_files({"pipeline.yaml": plan.PIPELINE_FILE}),
            f"{_CLIENT_VOLUME}:ro",
            f"{_MESH_VOLUME}:ro",
        ],
        "depends_on": _after("tokens"),
        "healthcheck": _health("python3", "-ISc", _IS_READY, patience=plan.LOAD_SECONDS),
        "user": f"{plan.USER}:{plan.USER}",
        "init": True,
        "restart": "unless-stopped",
        "stop_grace_period": f"{grace + plan.EXIT_SECONDS}s",
        **_CONFINED,
    }


def _coordinator(options: plan.Options, out: Path) -> Service:
    ports = [_port("GRPC", plan.COORDINATOR_PORT), _port("HTTP", plan.HTTP_PORT)]
    process = _process(None, options.environment, options.grace)
    process["command"] += options.coordinator_flags()
    if options.voices:
        process["volumes"].append(_bind(Path(options.voices), plan.VOICES, False, out=out))
    return {**_our_image("base"), **process, "ports": ports}


def _stage(pipeline: Pipeline, stage: Stage, options: plan.Options, out: Path) -> Service:
    environment: dict[str, str | None] = dict.fromkeys(["HF_TOKEN", "OMP_NUM_THREADS"])
    volumes: list[Any] = [_bind(Path(a), b, fixed, out=out) for a, b, fixed in options.mounts]
    if all(target != plan.CACHE for _, target, _ in options.mounts):
        volumes.append(_CACHE_VOLUME)
    if pipeline.folder and any(
        plan.lies_beside(pipeline, uses) for uses in plan.own_code(pipeline, stage)
    ):
        volumes.append(_bind(pipeline.folder, "/pipeline", True, out=out))
        environment["PYTHONPATH"] = "/pipeline"
    service = _process(stage, environment | options.environment, options.grace)
    service["volumes"] += volumes
    if image := options.image(stage.name):
        return {"image": _literal(image), **service}
    return {**_our_image(plan.extra(pipeline, stage)), **service}


def _mount_checkpoint(service: Service, checkpoint: Path, out: Path) -> str:
    """Returns its path in the container. A single file may need those beside it."""
    folder = checkpoint if checkpoint.is_dir() else checkpoint.parent
    for path in folder.iterdir():
        if not path.resolve().is_relative_to(folder.resolve()) and folder == checkpoint:
            raise PipelineError(
                f"{path} is a link out of its folder, which a container could not follow;"
                " name the model by its Hub id, or copy the folder with `cp -rL`"
            )
    # The names of the user's folders are kept, since a stage may read something from them.
    target = Path("/checkpoint", folder.resolve().name)
    service["volumes"].append(_bind(folder, str(target), True, out=out))
    return str(target / checkpoint.relative_to(folder))


def _gpus(host: str, devices: str) -> Service:
    variable = f"{host.upper().replace('-', '_')}_GPU"
    ids = [str(index) for index in gpu_indices(devices)] or [f"${{{variable}:-0}}"]
    device = {"driver": "nvidia", "device_ids": ids, "capabilities": ["gpu"]}
    # NCCL and vLLM need more than Docker's 64 MB.
    return {"shm_size": "8gb", "deploy": {"resources": {"reservations": {"devices": [device]}}}}


def _prometheus() -> Service:
    return {
        "image": "${STAGEMESH_PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}",
        "volumes": [*_files(_PROMETHEUS), f"{_CLIENT_VOLUME}:ro", "metrics:/prometheus"],
        "depends_on": _after("tokens"),
        **_web("PROMETHEUS", 9090, "/-/ready"),
    }


def _grafana() -> Service:
    return {
        "image": "grafana/grafana:12.1.0",
        # Anyone on this machine may look, and there is no account whose password could be guessed.
        "environment": [
            "GF_AUTH_ANONYMOUS_ENABLED=true",
            "GF_AUTH_DISABLE_LOGIN_FORM=true",
            "GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION=true",
            "GF_ANALYTICS_REPORTING_ENABLED=false",
            f"GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH={_GRAFANA[_DASHBOARD]}",
        ],
        "volumes": _files(_GRAFANA),
        **_web("GRAFANA", 3000, "/api/health"),
    }


def _web(name: str, port: int, path: str) -> Service:
    check = _health("wget", "-qO/dev/null", f"http://127.0.0.1:{port}{path}", patience=120)
    ports = [_port(name, port)]
    return {"ports": ports, "healthcheck": check, "restart": "unless-stopped", **_CONFINED}


def _health(*command: str, patience: int) -> dict[str, Any]:
    test = ["CMD", *command]
    return {"test": test, "interval": "5s", "timeout": "10s", "start_period": f"{patience}s"}


def _port(name: str, port: int) -> str:
    return f"127.0.0.1:${{STAGEMESH_{name}_PORT:-{port}}}:{port}"


def _files(targets: dict[str, str]) -> list[str]:
    return [f"./deploy/{name}:{target}:ro" for name, target in targets.items()]


def _bind(source: Path, target: str, read_only: bool, *, out: Path) -> dict[str, Any]:
    path = _path(source, out)
    return {"type": "bind", "source": path, "target": _literal(target), "read_only": read_only}


def _path(path: Path, out: Path) -> str:
    """Relative for what lies inside the project or just around it, so that both can move."""
    relative = os.path.relpath(path.resolve(), out.resolve())
    if relative.startswith("../"):
        return _literal(str(path.resolve()))
    return _literal(relative if relative in (".", "..") else f"./{relative}")


def _literal(text: str) -> str:
    return text.replace("$", "$$")
