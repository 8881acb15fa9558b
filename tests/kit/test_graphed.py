"""`graphed` with real graphs on a GPU, and with a stand-in for them on the CPU."""

import pytest
import torch

from gpu_kit import needs_gpu, pretend_graphs
from stagemesh_services.engines import cuda_graph
from stagemesh_services.kit import graphed

on_gpu = [pytest.mark.gpu, needs_gpu]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=on_gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        pretend_graphs(monkeypatch)
    return request.param


@pytest.fixture
def captures(device, monkeypatch):
    """For each capture, whether it was checked for waits."""
    made, record = [], cuda_graph.Recorder.record

    def counted(self, run, check):
        made.append(check)
        return record(self, run, check)

    monkeypatch.setattr(cuda_graph.Recorder, "record", counted)
    return made


def test_on_a_cpu_it_is_the_plain_function():
    run = graphed(lambda x, n: x * n, "cpu", [(torch.zeros(8),)])
    assert run(torch.ones(2), 3).tolist() == [3, 3]


def test_a_call_takes_the_first_bucket_that_it_fits_in(device, captures):
    seen = []

    def add(x, y):
        seen.append(len(x))
        return (x + y[:, None],)

    run = graphed(add, device, ((torch.zeros(n, 3), torch.zeros(n)) for n in (2, 4)))
    assert (seen[0], seen[-1], captures) == (4, 2, [True, True])
    for rows, width, padded in [(1, 3, (2, 3)), (3, 2, (4, 3)), (5, 3, (5, 3)), (1, 4, (1, 4))]:
        x, y = torch.rand(rows, width), torch.rand(rows)
        (result,) = run(x, y)
        assert (result.shape, result.device.type) == (padded, device)
        assert torch.equal(result[:rows, :width].cpu(), x + y[:, None])
    assert len(captures) == 2


def test_the_callers_tensors_are_never_its_buffers(device):
    for buckets in (None, [(first := torch.ones(2, device=device),)]):
        run = graphed(lambda x: x + 1, device, buckets)
        assert [run(x).tolist() for x in (first, torch.zeros(2))] == [[2, 2], [1, 1]]
        assert first.tolist() == [1, 1]


def test_without_buckets_each_shape_dtype_and_value_has_its_graph(device, captures):
    run = graphed(lambda x, n: x * n, device)
    ones = torch.ones(2, dtype=torch.long)
    for x, n in [(ones, 2), (ones, 2.0), (ones, 3), (ones[:1], 2), (ones.float(), 2)] * 2:
        x = x + len(captures)
        torch.testing.assert_close(run(x, n).cpu(), x * n)
    assert captures == [False] * 5


def test_the_sixteen_last_used_are_kept(device, captures):
    run = graphed(lambda x: x + 1, device)
    for size in [*range(1, 17), 1, 17, 1]:
        assert run(torch.ones(size)).tolist() == [2] * size
    assert len(captures) == 17
    run(torch.ones(2))
    assert len(captures) == 18


def test_a_fault_of_the_function_is_raised_and_costs_no_graphs(device, captures, caplog):
    run = graphed(lambda x: x.view(2, -1) + 1, device)
    with pytest.raises(RuntimeError, match="shape"):
        run(torch.ones(3))
    assert run(torch.ones(2)).tolist() == [[2], [2]]
    assert (len(captures), caplog.messages) == (2, [])


@pytest.mark.parametrize("buckets", [None, [(torch.zeros(4),), (torch.zeros(8),)]])
def test_what_cannot_be_captured_runs_plainly_with_one_warning(
    device, buckets, monkeypatch, caplog
):
    def refuse(self, run, check):
        raise RuntimeError("it waits\nand more")

    monkeypatch.setattr(cuda_graph.Recorder, "record", refuse)
    run = graphed(torch.neg, device, buckets)
    assert [run(torch.ones(n)).tolist() for n in (1, 2)] == [[-1], [-1, -1]]
    [warning] = caplog.messages
    assert warning.endswith("neg runs without CUDA graphs: it waits")


@pytest.mark.gpu
@needs_gpu
def test_a_hidden_wait_is_found_before_the_capture(caplog):
    run = graphed(lambda x: x * x.sum().item(), "cuda", [(torch.zeros(4),), (torch.zeros(8),)])
    assert run(torch.ones(2)).tolist() == [2, 2]
    [warning] = caplog.messages
    assert "synchronizing" in warning
    assert torch.cuda.get_sync_debug_mode() == 0 and torch.rand(1, device="cuda").item() < 1


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("buckets", [None, [(torch.zeros(2),)]])
def test_a_replay_runs_no_python(buckets):
    calls = []
    run = graphed(lambda x: calls.append(None) or x + 1, "cuda", buckets)
    run(torch.zeros(2))
    calls.clear()
    assert (run(torch.ones(2)).tolist(), calls) == ([2, 2], [])
