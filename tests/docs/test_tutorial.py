"""docs/guide/tutorial.md, followed as a reader would follow it."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from textwrap import indent

import pytest

from paths import ROOT

PAGE = (ROOT / "docs/guide/tutorial.md").read_text()
PLAIN, VOICE = PAGE.split("\n## A voice\n")


def blocks(text):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", text)


def named(block):
    """The file that its first line names, and the lines after that."""
    return re.fullmatch(r"(?s)# (\S+)\n(.*)", block).groups()


def run(command, shown, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        shlex.split(command),
        cwd=folder,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    fails = shown.startswith("error:")
    assert done.returncode == (2 if fails else 0), done.stdout + done.stderr
    printed = done.stderr if fails else done.stdout
    if command.startswith("pytest"):  # The page leaves out its progress and its time.
        printed = printed.splitlines()[-1].partition(" in ")[0]
    assert printed.strip() == shown.strip(), command


@pytest.mark.parametrize("part", [PLAIN, VOICE], ids=["plain", "voice"])
def test_each_command_prints_what_the_page_shows(part, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    commands = 0
    for language, block in blocks(part):
        if language == "console":
            for step in re.split(r"(?m)^\$ ", block)[1:]:
                run(*step.split("\n", 1), tmp_path)
                commands += 1
        elif not (name := named(block)[0]).startswith("examples/"):
            (tmp_path / name).write_text(block)
    assert commands == part.count("\n$ ") > 0


def test_what_it_quotes_is_in_the_examples():
    files = [named(block) for language, block in blocks(VOICE) if language != "console"]
    quotes = [(name, text) for name, text in files if name != "listen.py"]
    assert {name for name, _ in quotes} == {"examples/csm.py", "examples/csm.yaml"}
    for name, text in quotes:
        source = (ROOT / name).read_text()
        assert any(f"\n{indent(text, margin)}" in source for margin in ("", "    ")), text
