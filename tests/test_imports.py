"""The import rules in pyproject.toml can fail. `make lint` holds the source to them."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from paths import ROOT

CONFIG = ROOT / "pyproject.toml"
LAYERS, CIRCLES, FAMILIES = (
    contract["name"]
    for contract in tomllib.loads(CONFIG.read_text())["tool"]["importlinter"]["contracts"]
)
MODELS = "stagemesh_services/models"
PUBLIC = (
    "import stagemesh, stagemesh.plugin\nfrom stagemesh_services.kit import Vocoder\n"
    "from stagemesh_services.verify import Case\n"
)
# A tree that keeps every rule. The rules name none of its families or internal modules.
TREE = {
    "stagemesh/plugin": "",
    "stagemesh/a/b/one": "from . import two",
    "stagemesh/a/b/two": "",
    "stagemesh/c/three": "import stagemesh.a.b.one",
    "stagemesh_coordinator/a": "import stagemesh_coordinator.b",
    "stagemesh_coordinator/b": "",
    "stagemesh_services/inner": "import stagemesh.c.three",
    "stagemesh_services/kit/__init__": "from .piece import Vocoder",
    "stagemesh_services/kit/piece": "import stagemesh_services.inner",
    "stagemesh_services/verify/piece": "",
    f"{MODELS}/folder/__init__": PUBLIC,
    f"{MODELS}/folder/stage": PUBLIC + "from . import config",
    f"{MODELS}/folder/config": "",
    f"{MODELS}/module": PUBLIC,
}


@pytest.mark.parametrize(
    ("module", "line", "broken"),
    [
        ("stagemesh/plugin", "import json", []),
        ("stagemesh/plugin", "import stagemesh_coordinator.b", [LAYERS]),
        ("stagemesh_coordinator/b", "import stagemesh_services.inner", [LAYERS]),
        ("stagemesh/a/b/four", "import stagemesh.c.three", [CIRCLES]),
        ("stagemesh/a/b/two", "if TYPE_CHECKING: from . import one", [CIRCLES]),
        ("stagemesh_coordinator/b", "from . import a", [CIRCLES]),
        (f"{MODELS}/folder/config", "def late(): from . import stage", [CIRCLES]),
        (f"{MODELS}/module", "from stagemesh.c import three", [FAMILIES]),
        (f"{MODELS}/module", "from stagemesh_services.kit import piece", [FAMILIES]),
        (f"{MODELS}/folder/config", "import stagemesh_services.verify.piece", [FAMILIES]),
        (f"{MODELS}/folder/__init__", "import stagemesh_services.inner", [FAMILIES]),
        (f"{MODELS}/folder/stage", "from .. import module", [FAMILIES]),
        (f"{MODELS}/module", "from .folder import config", [FAMILIES]),
    ],
)
def test_an_import_breaks_its_rule(tmp_path, module, line, broken):
    for name, text in (TREE | {module: f"{TREE.get(module, '')}\n{line}\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.py").write_text(text)
        for package in Path(name).parents[:-1]:
            (tmp_path / package / "__init__.py").touch()
    done = subprocess.run(
        [Path(sys.executable).with_name("lint-imports"), "--config", CONFIG, "--no-cache"],
        cwd=tmp_path,  # It looks here first for the packages.
        env=os.environ | {"COLUMNS": "200"},
        capture_output=True,
        text=True,
    )
    found = [name for name in (LAYERS, CIRCLES, FAMILIES) if f"{name} BROKEN" in done.stdout]
    assert (found, done.returncode) == (broken, len(broken)), done.stdout


def test_onnxruntime_is_imported_with_its_telemetry_off(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    program = """
import os, sys
def stop_before_it(event, args):
    if event == "import" and args[0] == "onnxruntime":
        sys.exit(f"disabled={os.environ.get('ORT_DISABLE_TELEMETRY')}")
sys.addaudithook(stop_before_it)
import stagemesh_services.models.piper
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr == "disabled=1\n"
