import gc
import os
import re
from collections import Counter

import pytest

from vllm_on_cpu import needs_vllm

# Tests run side by side, and torch's idle threads would spin on the cores that another needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Or every import of vLLM starts several processes that compile GPU tools in the background.
os.environ.setdefault("HUMMING_DISABLE_PARALLEL_BUILD", "1")

# `make quick` leaves out a test that has one of these marks, uses one of these fixtures, or whose
# id matches one of these patterns.
SLOW_MARKS = (pytest.mark.gpu.mark, pytest.mark.models.mark, needs_vllm.mark)
SLOW_FIXTURES = {"browser", "kubectl", "watched"}  # Chromium, Kubernetes and Prometheus
SLOW_IDS = (
    # Docker, and compilers.
    "deploy/test_compose.py",
    "deploy/test_deploy.py::test_compose_reads",
    "mesh/test_any_language.py",
    "engines/test_gpu_interpreted.py",
    # Each test starts engines of its own.
    "engines/test_(prefix_cache|int8).py",
    # Torch in other processes, each of which takes seconds to import it.
    r"models/test_\w+_mesh.py",
    "models/test_conversations.py",
    "engines/test_engines.py",
    "engines/test_(sampling|grammar)",
    "kit/test_tools.py",
    "models/test_(family_tools|dynin_text_rules).py",
    "mesh/test_edges.py",
    "cli/test_verify.py",
    "cli/test_check.py::test_(arguments_of_vllm|a_built_in$|a_file_may_quote|check_and_launch)",
    r"pipeline/test_loading.py::test_(check_draws|check_as_json|builtin_pipelines_load.*\[spark)",
    r"test_release.py::.*\[(files|builtins)\]",
    "kit/test_hub.py",
    "pipeline/test_model_index.py::test_a_missing_extra",
    "kit/test_recordings.py",
    "models/test_detector_semantic.py",
    "http/test_text_routes.py",
    "http/test_openai_pipelines.py::test_(spark|vision|dynin)",
    "kit/test_csm_example.py::test_it_streams",
    r"docs/test_tutorial.py::.*\[voice\]",
    # They run a whole tiny checkpoint beside its reference.
    "models/test_(qwen3_omni|qwen3_omni_encoders|qwen3_tts|code2wav|dynin_codecs|whisper_steps).py",
    "models/test_(qwen3_omni_video|smolvlm2|diffusion).py",
    "models/test_dynin_backbone.py::test_every_task",
    # They wait for real timeouts and restarts.
    "mesh/test_(faults|cluster|processes|soak).py",
    "live/test_call_faults.py",
    "cli/test_(bench|breakpoint|talk).py",
    "live/test_grpc",
    "cli/test_check.py::.*took over",
    "pipeline/test_placement.py::test_(stages_on_one_gpu_load|vllm_loads)",
    # Each starts several meshes.
    "mesh/test_(several|standalone).py",
    "cli/test_quoted.py",
    "http/test_video.py",
    "http/test_cloned_voices.py",
    "mesh/test_voice_stores.py",
    "pipeline/test_drivers.py",
    "pipeline/test_shares.py::test_(the_table|check_and|a_plan_that)",
    "http/test_realtime",
    # A mesh of many processes for each seed.
    "mesh/test_random_graphs.py",
)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """A quarter of its time would go to looking for garbage among the imports."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if (
            any(mark in SLOW_MARKS for mark in item.iter_markers())
            or SLOW_FIXTURES.intersection(item.fixturenames)
            or re.search("|".join(SLOW_IDS), item.nodeid)
        ):
            item.add_marker(pytest.mark.slow)
    items.sort(key=_short_files_last(items))


def _short_files_last(items):
    """So that no worker is left alone with a long file at the end. xdist goes by counts alone."""
    counts = Counter(item.path for item in items)
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    return lambda item: (item.path not in slow and counts[item.path] < 16, -counts[item.path])


@pytest.fixture(autouse=True, scope="session")
def private_state(tmp_path_factory):
    """Keeps the tests away from the user's own tokens."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.delenv("STAGEMESH_TOKEN", raising=False)
        patch.delenv("STAGEMESH_MESH_TOKEN", raising=False)
        yield
