"""Makes a compose project's two tokens at its first start. It runs in a container."""

from __future__ import annotations

import secrets
from pathlib import Path

from stagemesh.wire.security import MESH_TOKEN_VARIABLE, TOKEN_VARIABLE, read_token

# In two volumes, so that Prometheus can be given the first alone.
CLIENT_TOKEN = Path("/run/stagemesh/client/token")
MESH_TOKEN = Path("/run/stagemesh/mesh/token")

if __name__ == "__main__":
    for path, variable in ((CLIENT_TOKEN, TOKEN_VARIABLE), (MESH_TOKEN, MESH_TOKEN_VARIABLE)):
        if not path.exists():
            draft = path.with_suffix(".new")
            draft.write_text(read_token(None, variable) or secrets.token_urlsafe(32), "utf-8")
            draft.rename(path)
