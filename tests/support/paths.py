"""Where the tests find their files."""

from pathlib import Path

SUPPORT = Path(__file__).resolve().parent
DATA = SUPPORT.parent / "data"
ROOT = SUPPORT.parents[1]
SHARED = ROOT.parent / "shared"
