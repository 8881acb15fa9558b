"""Writes a project's folder, with what its images are built from."""

from __future__ import annotations

import json
import shutil
from importlib import metadata
from pathlib import Path

from stagemesh.pipeline.errors import PipelineError

# What tells our files from the user's.
MARK = "`stagemesh deploy` overwrites this file."
HEADER = f"# {MARK}\n"

_HERE = Path(__file__).resolve().parent
# A wheel has the checkout's deploy/ inside this package.
CHECKOUT = None if (_HERE / "files").is_dir() else _HERE.parents[2]
STATIC = CHECKOUT / "deploy" if CHECKOUT else _HERE / "files"

_SOURCE = "deploy/source"
_PACKAGES = ("stagemesh", "stagemesh_services", "stagemesh_coordinator")


def source_folder(out: Path) -> Path:
    return CHECKOUT or out / _SOURCE


def write_project(out: Path, files: dict[str, str]) -> None:
    """Writes nothing if that would overwrite a file of the user's."""
    if CHECKOUT is None:
        files = files | {f"{_SOURCE}/pyproject.toml": _pyproject()}
    for name in files:
        if (out / name).exists() and MARK.encode() not in (out / name).read_bytes():
            raise PipelineError(f"{out / name} is not stagemesh's to overwrite; choose an --out")
    for name, text in files.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        # In place, since a running container has this very file mounted.
        (out / name).write_text(text, "utf-8", newline="\n")
        (out / name).chmod(0o644)  # Containers read it as other users.
    if CHECKOUT is None:
        _copy_installed(out / _SOURCE)


def _copy_installed(source: Path) -> None:
    """Without a checkout, images are built from a copy of the code that is running now."""
    for package in _PACKAGES:
        shutil.rmtree(source / package, ignore_errors=True)
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(_HERE.parents[1] / package, source / package, ignore=ignore)
    (source / "deploy").mkdir(exist_ok=True)
    shutil.copyfile(STATIC / "Dockerfile", source / "deploy/Dockerfile")
    (source / "constraints.txt").touch()


def _pyproject() -> str:
    installed = metadata.distribution("stagemesh")
    needs: dict[str, list[str]] = {}
    for line in installed.requires or ():
        requirement, _, extra = line.partition("; extra == ")
        needs.setdefault(extra.strip("'\""), []).append(requirement)
    [script] = installed.entry_points.select(group="console_scripts", name="stagemesh")
    lines = [
        "[build-system]",
        'requires = ["hatchling"]',
        'build-backend = "hatchling.build"',
        "[project]",
        'name = "stagemesh"',
        f'version = "{installed.version}"',
        f'scripts = {{ stagemesh = "{script.value}" }}',
        f"dependencies = {json.dumps(needs.pop(''))}",
        "[project.optional-dependencies]",
        *(f"{extra} = {json.dumps(requirements)}" for extra, requirements in needs.items()),
        "[tool.hatch.build.targets.wheel]",
        f"packages = {json.dumps(_PACKAGES)}",
    ]
    return HEADER + "\n".join(lines) + "\n"
