"""What a release offered stays: programs written against it run, and its files open the same.

Never edit data/release to make this pass. At the next release, add its pipeline files there and
run `python tests/test_release.py` to take the snapshot again.
"""

import argparse
import contextlib
import http.client
import importlib.util
import inspect
import io
import json
import pkgutil
import re
import subprocess
import sys
import typing
from pathlib import Path
from unittest import mock

import pytest
from prometheus_client.parser import text_string_to_metric_families

import stagemesh
import stagemesh.plugin
import stagemesh.v1
import stagemesh_services.verify
from stagemesh.pipeline.builtins import builtin, builtin_pipelines
from stagemesh.pipeline.importing import import_target
from stagemesh.telemetry.metrics import COORDINATOR, WORKER
from stagemesh_coordinator.cli import main

DATA = Path(__file__).parent / "data" / "release"
SNAPSHOT, PIPELINES = DATA / "surface.json", DATA / "pipelines"
# A server does not list its routes, so each is asked for.
ROUTES = {
    "GET": "/ /healthz /readyz /metrics /targets /console/state /v1/models /v1/models/tones",
    "POST": "/console/run /v1/chat/completions /v1/audio/transcriptions /v1/audio/speech"
    " /v1/images/generations",
}


def breaks(old, new, path=""):
    """Maps and lists may grow, but `positional` only at its end, and `required` only shrinks."""
    if isinstance(old, dict) and isinstance(new, dict):
        found = [f"{path}/{key} is gone" for key in old if key not in new]
        return found + [b for k in old if k in new for b in breaks(old[k], new[k], f"{path}/{k}")]
    if not (isinstance(old, list) and isinstance(new, list)):
        kept = old == new
    elif path.endswith("/positional"):
        kept = new[: len(old)] == old
    else:
        kept = set(new) <= set(old) if path.endswith("/required") else set(old) <= set(new)
    return [] if kept else [f"{path} was {old} and is {new}"]


def signature(function):
    every = inspect.signature(function).parameters.values()
    named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return {
        "positional": [p.name for p in named if p.kind != p.KEYWORD_ONLY],
        "accepts": [p.name if p in named else p.kind.name for p in every if p.kind],
        "required": [p.name for p in named if p.default is p.empty],
        "defaults": {p.name: repr(p.default) for p in named if p.default is not p.empty},
        "async": inspect.iscoroutinefunction(function),
    }


def members(cls):
    found = dict.fromkeys(getattr(cls, "__dataclass_fields__", ()), "attribute")
    if issubclass(cls, Exception | stagemesh.ModelPlugin):
        found |= dict.fromkeys(re.findall(r"self\.(\w+) =", inspect.getsource(cls)), "attribute")
    for name, member in inspect.getmembers(cls):
        if re.fullmatch(r"__(a?(enter|exit|iter|next)|call)__", name):
            found[name] = "protocol"
        elif not name.startswith("_") and not hasattr(Exception, name):
            found.setdefault(name, signature(member) if inspect.isroutine(member) else "attribute")
    return {name: each for name, each in found.items() if not re.match("_[^_]", name)}


def api(thing):
    if not inspect.isclass(thing):
        return signature(thing)
    hooks = sorted(getattr(thing, "__abstractmethods__", ()))
    made = {} if thing is stagemesh.Request else {"()": signature(thing)}  # The worker makes it.
    return made | members(thing) | {"required": hooks}


def python():
    found = {
        f"{module.__name__}.{name}": api(getattr(module, name))
        for module in (stagemesh, stagemesh_services.verify)
        for name in module.__all__
    }
    for name in ("Batch", "ModelPlugin", "PluginRequest"):
        found[f"stagemesh.plugin.{name}"] = api(getattr(stagemesh.plugin, name))
    found["stagemesh.plugin"] = [name for name in ["Outputs"] if hasattr(stagemesh.plugin, name)]
    for client in (stagemesh.Client, stagemesh.AsyncClient):
        stream = typing.get_type_hints(client.generate)["return"]
        found[f"what {client.__name__}.generate returns"] = members(stream)
    return found


def modules():
    stubs = [f"stagemesh.v1.{each.name}" for each in pkgutil.iter_modules(stagemesh.v1.__path__)]
    # Installed scripts and generated cluster files spell these out, so they cannot move.
    run = ["stagemesh_coordinator.__main__", "stagemesh_coordinator.deploy.tokens"]
    return {
        "imported": [importlib.import_module(name).__name__ for name in stubs],
        "run": [name for name in run if importlib.util.find_spec(name)],
        "script": signature(pkgutil.resolve_name("stagemesh_coordinator.cli:main")),
    }


def flags(parser):
    named = {name: a for a in parser._actions for name in a.option_strings or [a.dest]}
    return {
        "positional": [name for name, a in named.items() if not a.option_strings],
        "required": [name for name, a in named.items() if a.required],
        "switches": [name for name, a in named.items() if a.nargs == 0],
        "valued": [name for name, a in named.items() if a.nargs != 0],
        "defaults": {n: repr(a.default) for n, a in named.items() if not a.required},
        "choices": {name: list(a.choices) for name, a in named.items() if a.choices},
    }


def commands():
    # The parser that `main` builds, since --help leaves some defaults out.
    stop = mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True)
    with stop as parse, contextlib.suppress(SystemExit):
        parse.side_effect = SystemExit
        main([])
    (choices,) = [a.choices for a in parse.call_args.args[0]._actions if a.choices]
    return {name: flags(parser) for name, parser in choices.items()}


def fetch(address, method, path):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=30)) as connection:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def routes(address):
    # A handler may answer 404 itself, but only a path that is routed refuses a method.
    return [
        f"{method} {path}"
        for method, paths in ROUTES.items()
        for path in paths.split()
        if fetch(address, "TRACE", path)[0] == 405 and fetch(address, method, path)[0] != 405
    ]


def metrics(address, registry):
    declared = {family.name: c for c in registry._collector_to_names for family in c.collect()}
    found = {}
    for family in text_string_to_metric_families(fetch(address, "GET", "/metrics")[1]):
        if family.name.startswith("stagemesh_"):
            labels = {label for sample in family.samples for label in sample.labels} - {"le"}
            if not family.samples:  # It takes a model or a GPU to show these.
                collector = declared[family.name]
                labels = getattr(collector, "_labelnames", None) or collector._labels
            name = family.name + "_total" * (family.type == "counter")
            found[name] = {"type": family.type, "labels": sorted(labels)}
    return found


def served():
    command = [sys.executable, "-m", "stagemesh_coordinator", "serve", "--cpu"]
    command += [PIPELINES / "examples/tones.yaml", "--listen=127.0.0.1:0", "--http=127.0.0.1:0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (ready := re.search(r"gRPC on ([\d.:]+), HTTP on ([\d.:]+)", log)):
                log += (line := server.stderr.readline())
                assert line, log
            with stagemesh.Client(ready[1]) as client:
                list(client.generate("two words"))
            address = ready[2]
            worker = json.loads(fetch(address, "GET", "/targets")[1])[-1]["targets"][0]
            return {
                "coordinator": {
                    "routes": routes(address),
                    "metrics": metrics(address, COORDINATOR),
                },
                "worker": {"routes": routes(worker), "metrics": metrics(worker, WORKER)},
            }
        finally:
            server.terminate()


def uses():
    declared = {n: getattr(import_target(n, None), "params", None) or {} for n in builtin("stages")}
    return {n: {key: repr(p.default) for key, p in each.items()} for n, each in declared.items()}


def check(pipeline):
    # Other tests import modules of these names, which `check` would take for a clash.
    hidden = dict.fromkeys(["tones", "steering", "parts", "my_stages"])
    with mock.patch.dict(sys.modules, hidden), contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["check", str(pipeline), "--json"]) == 0, out.getvalue()
    return json.loads(out.getvalue())


def files():
    def exact(entry):  # As text, since what a file means may not even grow.
        return {key: json.dumps(value, sort_keys=True) for key, value in entry.items()}

    found = {}
    for path in sorted(PIPELINES.rglob("*.yaml")):
        read = check(path)
        found[path.relative_to(PIPELINES).as_posix()] = {
            "name": read["name"],
            "stages": {name: exact(stage) for name, stage in read["stages"].items()},
            "edges": {f"{edge['from']} -> {edge['to']}": exact(edge) for edge in read["edges"]},
            "limits": read["limits"],
            "ignored": len(read["ignored"]),
        }
    return found


def builtins():
    stages = {name: check(name)["stages"] for name in builtin_pipelines()}
    return {name: {s: each[s]["fingerprint"] for s in each} for name, each in stages.items()}


PARTS = {f.__name__: f for f in (python, modules, commands, served, uses, files, builtins)}


def surface(parts=PARTS):
    """What this checkout offers."""
    return {part: PARTS[part]() for part in parts}


@pytest.mark.parametrize("part", PARTS)
def test_what_was_released_is_still_offered(part):
    assert breaks(json.loads(SNAPSHOT.read_text())[part], surface([part])[part]) == []


@pytest.mark.parametrize(
    ("later", "broken"),
    [
        ({"f": lambda a, b=1, c=2, *, d=3: 0, "g": lambda: 0}, False),
        ({"f": lambda a=0, b=1: 0}, False),
        ({"g": lambda a, b=1: 0}, True),
        ({"f": lambda a: 0}, True),
        ({"f": lambda x, b=1: 0}, True),
        ({"f": lambda a, c=2, b=1: 0}, True),
        ({"f": lambda a, *, b=1: 0}, True),
        ({"f": lambda a, b=2: 0}, True),
        ({"f": lambda a, b=1, *, c: 0}, True),
    ],
)
def test_a_break_fails_and_an_addition_passes(later, broken):
    now = {name: api(function) for name, function in later.items()}
    assert bool(breaks({"f": api(lambda a, b=1: 0)}, now)) == broken


if __name__ == "__main__":
    text = json.dumps(surface(), indent=1)
    # Lists hold only names, and read better on one line.
    SNAPSHOT.write_text(
        re.sub(r"(?s)\[\n.*?\n *\]", lambda m: json.dumps(json.loads(m[0])), text) + "\n"
    )
