import os

import pytest

# Tests run side by side, and torch's idle threads would spin on the cores that another needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(autouse=True, scope="session")
def private_state(tmp_path_factory):
    """Keeps the tests away from the user's own tokens."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.delenv("STAGEMESH_TOKEN", raising=False)
        patch.delenv("STAGEMESH_MESH_TOKEN", raising=False)
        yield
