import json

from meshes import cli, mesh_fixture

running, mesh = mesh_fixture(
    {
        "source": {"params": {"do": "count", "n": 4, "size": 1}},
        "slow": {"params": {"do": "dawdle"}, "output": "text"},
        "speak": {"params": {"do": "stutter"}, "output": "audio"},
    },
    ["source slow", "slow speak"],
    limits={"max_requests": 4},
)


def bench(mesh, *flags):
    return cli("bench", "--address", mesh.address, "--text", "x", "--requests", 8, *flags)


def test_the_report_names_the_slow_stage_and_not_those_that_wait_for_it(mesh):
    report = json.loads(bench(mesh, "--concurrency", 3, "--json").stdout)
    assert (report["requests"], report["errors"], report["bottleneck"]) == (8, {}, "slow")
    slow, speak = report["stages"]["slow"], report["stages"]["speak"]
    assert round(slow["tokens_per_second"] * report["seconds"]) == 8 * 4
    # Lower bounds only, which follow from the sleeps on any machine.
    assert slow["first_text_ms"]["p50"] >= 99 and slow["working_ms"]["p50"] >= 396
    assert speak["first_audio_ms"]["p50"] >= 99 and slow["between_tokens_ms"]["p99"] > 0
    assert speak["real_time_factor"] >= 9.9 and speak["underruns"] > 0


def test_a_rate_does_not_wait_for_the_mesh_and_errors_are_counted(mesh):
    result = bench(mesh, "--rate", 10_000)
    assert result.returncode == 1
    assert "bottleneck: slow" in result.stdout and "4 RESOURCE_EXHAUSTED" in result.stdout
