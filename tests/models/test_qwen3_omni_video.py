"""Qwen3-Omni watches clips, with and without their sound, as transformers' `generate` does."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from test_qwen3_omni import TALK, THINK, assert_same, folder, picture, sound, speak, stages, whole

from clips import filmed, noise
from stage_calls import call
from stagemesh import Chunk, MeshError, Video
from stagemesh_services.kit import Clip
from stagemesh_services.models.qwen3_omni import reference

__all__ = ["folder", "stages", "whole"]

SMALL = THINK | {"use_audio_in_video": True, "video_fps": 2.0, "video_max_pixels": 6 * 32 * 32}
WHY = Chunk(text="Why?")


def clip(count, seconds=None, size=(100, 70), **how):
    samples = None if seconds is None else sound(seconds).audio.samples()
    return Chunk(video=filmed(noise(count, *size, seed=count), sound=samples, **how))


CASES = {
    "silent": ([clip(33), WHY], {}),
    "with its sound": ([clip(33, 3.3), WHY], {}),
    "without its sound": ([clip(33, 3.3), WHY], {"use_audio_in_video": False}),
    "frames after the sound": ([clip(41, 1.2, format="webm", live=True), WHY], {"video_fps": 1.0}),
    "fewer frames than asked for": ([clip(6, 6, rate=1), WHY], {}),
    "one frame": ([clip(1), WHY], {}),
    "at the usual size": ([clip(2), WHY], {"video_max_pixels": 768 * 32 * 32}),
    # The words after these begin below the positions of the frames' right edge.
    "wide": ([clip(2, 0.2, (1920, 32))], {"video_max_pixels": 64 * 32 * 32}),
    "wide, and a picture": (
        [clip(2, 0.2, (1920, 32)), picture(64, 64)],
        {"video_max_pixels": 64 * 32 * 32},
    ),
    "among others": ([picture(96, 64), clip(20, 2), sound(0.5), clip(12, 1.2), WHY], {}),
    "two silent ones": ([clip(20), sound(0.5), clip(12, size=(40, 90)), picture(64, 64)], {}),
}


@pytest.mark.parametrize("name", CASES)
def test_text_and_speech_equal_generate(stages, whole, monkeypatch, name):
    if name == "wide, and a picture" and not hasattr(whole[0].talker, "compute_3d_position_ids"):
        pytest.skip("this transformers' talker counts on from the largest position, not the last")
    chunks, params = CASES[name][0], SMALL | CASES[name][1]
    theirs = []
    for model in (whole[0].thinker, whole[0].talker):

        def noted(*args, rope_index=model.get_rope_index, **options):
            theirs.append(rope_index(*args, **options))
            return theirs[-1]

        monkeypatch.setattr(model, "get_rope_index", noted)
    ours = []
    for model in (stages[0]._chat.model, stages[1]._model):

        def given(request, prompt, *args, generate=model.generate, **options):
            ours.append(prompt)
            return generate(request, prompt, *args, **options)

        monkeypatch.setattr(model, "generate", given)
    messages = [reference.user_message(whole[1], chunks, params)]
    wanted = reference.generate(*whole, messages, params, TALK)
    assert_same(asyncio.run(speak(stages, chunks, params)), wanted)
    # A tiny model's choices may survive a position that is wrong.
    for prompt, (positions, _) in zip(ours, theirs[-2:], strict=True):
        rows = [list(each) for each in prompt.positions]
        after = max(map(max, rows), default=-1) + 1
        rows += [[after + at] * 3 for at in range(len(prompt.ids) - len(rows))]
        assert rows[: len(prompt.ids)] == positions[:, 0].T.tolist()


def test_a_clips_rows_equal_transformers_and_follow_the_settings(stages, whole):
    chunk, thinker = clip(33, 3.3), whole[0].thinker
    for params in (SMALL, SMALL | {"video_fps": 1.0}, SMALL | {"video_max_pixels": 2048}):
        messages = [reference.user_message(whole[1], [chunk], params)]
        inputs = reference._inputs(whole[1], messages)
        output = thinker.visual(inputs["pixel_values_videos"], grid_thw=inputs["video_grid_thw"])
        request = SimpleNamespace(kept=lambda key, make: make(), params=params)
        [media] = asyncio.run(stages[0]._senses(request, [chunk.video], 2048))
        got = torch.cat([media.rows[None], media.deepstack]).cpu()[:, ~media.is_heard]
        wanted = torch.stack([output.pooler_output, *output.deepstack_features])
        torch.testing.assert_close(got, wanted, atol=2e-4, rtol=1e-3)


def test_a_clip_that_is_cut_or_too_long_is_refused_with_no_frame_encoded(stages, monkeypatch):
    monkeypatch.setattr(Clip, "encode", pytest.fail)
    refused = {
        "cut short": Video(clip(9, 1).video.data[:-9]),
        "takes fewer with a lower video_fps or video_max_pixels": clip(40, rate=2).video,
        "in the video, the audio takes": filmed(2, sound=np.zeros(16_000 * 160)),
    }
    for cause, video in refused.items():
        with pytest.raises(MeshError, match=cause) as caught:
            asyncio.run(call(stages[0], [Chunk(video=video)]))
        assert caught.value.param == "video"
