"""`FramePlugin`'s draws and `pick`. The families' tests compare whole speeches."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from stagemesh.plugin import Batch, PluginRequest
from stagemesh_services.kit import FramePlugin, pick

LOGITS = torch.randn(1, 40, generator=torch.Generator().manual_seed(0)) * 2


@pytest.mark.parametrize(("top_k", "top_p"), [(1, 1.0), (5, 1.0), (99, 1.0), (99, 0.7), (8, 0.8)])
def test_pick_follows_the_distribution_that_transformers_samples(top_k, top_p):
    wanted = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, LOGITS)).softmax(dim=1)[0]
    # From 0 to the highest draw that there is.
    draws = torch.linspace(0, 1 - 2**-24, 4000)
    picks = pick(LOGITS.expand(len(draws), -1), draws, top_k, top_p)
    assert picks[0] == LOGITS.argmax() and wanted[picks].all()
    torch.testing.assert_close(picks.bincount(minlength=40) / 4000, wanted, atol=1e-3, rtol=0)


class Dice(FramePlugin):
    """A frame is its draws, as codes from 0 to 999."""

    def __init__(self, *seeds, temperature=1.0):
        table = torch.nn.Embedding(1, 4)
        model = SimpleNamespace(
            get_input_embeddings=lambda: table, dtype=torch.float32, device=torch.device("cpu")
        )
        super().__init__(model, groups=4)
        self.dummy_run(1)
        for slot, seed in enumerate(seeds):
            params = {"seed": seed, "temperature": temperature}
            self.on_add_request(
                slot, PluginRequest("", params, {"prompt": SimpleNamespace(ids=[])})
            )

    def complete(self, hidden, first, draws):
        return torch.cat([first[:, None], (draws * 1000).long()], dim=1)

    def embed(self, frames):
        return frames.float()

    def step(self, *slots):
        batch = Batch(list(slots), [], [], [], torch.zeros(len(slots), 4))
        frames = self.draw_frames(torch.zeros(len(slots)).long(), batch.embeds, batch).numpy()
        for slot, frame in zip(slots, frames, strict=True):
            self.keep_frame(slot, frame)
        return frames[:, 1:]


def test_draws_are_even_and_unrelated_between_groups_frames_and_seeds():
    dice = Dice(0, 1, None, None)
    codes = np.stack([dice.step(0, 1, 2, 3) for _ in range(1000)])
    assert codes[:, 2].tolist() != codes[:, 3].tolist()
    seeded = codes[:, :2].reshape(1000, -1)
    assert np.abs(np.bincount(seeded.ravel() // 100) / seeded.size - 0.1).max() < 0.02
    columns = np.concatenate([seeded[1:], seeded[:-1]], axis=1)
    assert np.abs(np.corrcoef(columns.T) - np.eye(12)).max() < 0.15


def test_a_temperature_of_0_draws_only_zeros():
    assert not Dice(1, None, temperature=0).step(0, 1).any()
