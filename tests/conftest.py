import pytest


@pytest.fixture(autouse=True, scope="session")
def private_state(tmp_path_factory):
    """Keeps the tests away from the user's own tokens."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.delenv("STAGEMESH_TOKEN", raising=False)
        patch.delenv("STAGEMESH_MESH_TOKEN", raising=False)
        yield
