"""`Encoder` on a CPU, in buckets with a stand-in for graphs, and with real graphs on a GPU."""

import asyncio

import pytest
import torch

from gpu_kit import needs_gpu, pretend_graphs
from stagemesh_services.kit import Encoder

BUCKETS = [(1, 4), (4, 4), (1, 8), (2, 8)]
EXAMPLE = [torch.zeros(1, 3), torch.zeros(1, dtype=torch.long)]
on_gpu = [pytest.mark.gpu, needs_gpu]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=on_gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        pretend_graphs(monkeypatch)
    return request.param


def centred(lengths, values, shifts):
    """It sums over the padding too, so anything but zeros there shows."""
    return values - values.sum(1, keepdim=True) / lengths[:, None, None] + shifts[..., None]


def item(length):
    return torch.rand(length, 3), torch.arange(length)


def together(encoder, items):
    async def send():
        return await asyncio.gather(*(encoder(*each) for each in items), return_exceptions=True)

    return asyncio.run(send())


def assert_centred(results, items):
    for got, (values, shifts) in zip(results, items, strict=True):
        torch.testing.assert_close(got.cpu(), values - values.mean(0) + shifts[:, None])


def watched(device):
    """An encoder, and the shape of each pass that has run Python since it was made."""
    shapes = []

    def fn(lengths, values, shifts):
        shapes.append(tuple(shifts.shape))
        return centred(lengths, values, shifts)

    encoder = Encoder(fn, device, EXAMPLE, BUCKETS)
    shapes.clear()
    return encoder, shapes


@pytest.mark.parametrize(
    ("lengths", "passes"),
    [
        ([3], [(1, 4)]),
        ([5], [(1, 8)]),
        ([1, 4, 2], [(4, 4)]),
        ([2, 7], [(2, 8)]),
        ([2, 7, 3], [(2, 8), (1, 4)]),
        ([1] * 5, [(4, 4), (1, 4)]),
        ([2, 9, 2], [(1, 4), (1, 9), (1, 4)]),
    ],
)
def test_items_share_the_least_bucket_that_holds_them(device, lengths, passes):
    (encoder, shapes), items = watched(device), list(map(item, lengths))
    results = together(encoder, items)
    assert_centred(results, items)
    assert {each.device.type for each in results} == {device}
    # A real graph runs no Python.
    assert shapes == [each for each in passes if device == "cpu" or each not in BUCKETS]


def test_a_cpu_pads_nothing():
    (encoder, shapes), items = watched("cpu"), list(map(item, [2, 3, 2]))
    assert_centred(together(encoder, items), items)
    assert shapes == [(1, 3), (2, 2)]


def test_an_item_touches_neither_its_company_nor_a_later_pass(device):
    encoder, _ = watched(device)
    spoiled = (torch.full((4, 3), torch.nan), torch.arange(4))
    first, later = [item(3)], [item(1), item(2), item(1)]
    *kept, _, _, lost = together(encoder, [*first, spoiled, spoiled, spoiled])
    assert_centred(together(encoder, later), later)
    assert_centred(kept, first)
    assert lost.isnan().all()


def test_a_place_with_no_item_is_as_harmless_as_zeros(device):
    def fn(lengths, values, shifts):
        return values + 0 * centred(lengths, values, shifts).sum()

    items = [item(2), item(3)]
    for got, (values, _) in zip(
        together(Encoder(fn, device, EXAMPLE, BUCKETS), items), items, strict=True
    ):
        assert torch.equal(got.cpu(), values)


def test_rows_says_how_many_an_item_owns(device):
    def halve(lengths, values, shifts):
        return values[:, ::2]

    encoder = Encoder(halve, device, EXAMPLE, BUCKETS, rows=lambda length: (length + 1) // 2)
    items = [item(3), item(8), item(11)]
    for got, (values, _) in zip(together(encoder, items), items, strict=True):
        assert torch.equal(got.cpu(), values[::2])


def test_an_item_of_the_wrong_shape_fails_alone(device):
    good = item(2)
    bad = [item(0), (good[0], torch.arange(1)), (torch.rand(2, 1), good[1]), good[:1], ()]
    result, *errors = together(watched(device)[0], [good, *bad])
    assert_centred([result], [good])
    assert all("an item's shapes must be [('n', 3), ('n',)]" in str(each) for each in errors)


@pytest.mark.parametrize("buckets", [[], [(0, 4)]])
def test_it_needs_buckets(buckets):
    with pytest.raises(ValueError, match="buckets must be"):
        Encoder(centred, "cpu", EXAMPLE, buckets)


@pytest.mark.gpu
@needs_gpu
def test_it_does_not_wait_for_the_default_stream():
    (encoder, _), items = watched("cuda"), [item(3), item(7)]
    together(encoder, items)
    torch.cuda._sleep(4_000_000_000)
    results = together(encoder, items)
    assert not torch.cuda.default_stream().query()
    assert_centred(results, items)
