"""Qwen3-Omni's reference for `stagemesh verify`: `generate` on the whole model in transformers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from transformers import Qwen3OmniMoeForConditionalGeneration
from transformers.video_utils import VideoMetadata

from stagemesh import Audio, Chunk, Video
from stagemesh_services.kit import ChatModel, Clip, Windows, decode_image
from stagemesh_services.models.qwen3_omni.network import SAMPLE_RATE
from stagemesh_services.models.qwen3_omni.watching import LEAST_PIXELS, pair_seconds
from stagemesh_services.verify import Case, Reference

Params = dict[str, Any]


def generate(
    model: Any, processor: Any, messages: list[Any], thinker: Params, talker: Params | None
) -> list[Chunk]:
    """What each of the three stages should send, greedily. Without `talker`, only the first."""
    inputs = _inputs(processor, messages).to(model.device, model.dtype)
    ends = [model.config.im_end_token_id, processor.tokenizer.eos_token_id]
    options = {
        "thinker_do_sample": False,
        "thinker_max_new_tokens": thinker["max_tokens"],
        "thinker_eos_token_id": None if thinker.get("ignore_eos") else ends,
        "thinker_repetition_penalty": thinker.get("repetition_penalty") or 1.0,
        "use_audio_in_video": any("audio" in each for each in _parts(messages, "video")),
    }
    output = model.generate(**inputs, **options, return_audio=False)
    # Some versions give a pair, with no sound in it.
    ids = (output[0] if isinstance(output, tuple) else output)[0].tolist()
    ids = ids[inputs["input_ids"].shape[1] :]
    reason = "stop" if ids[-1] in ends and not thinker.get("ignore_eos") else "length"
    text = processor.tokenizer.decode(
        ids[:-1] if reason == "stop" else ids,
        skip_special_tokens=True,
        clean_up_tokenization_spaces=False,
    )
    answer = Chunk(text=text, token_ids=ids, finish_reason=reason)
    if talker is None:
        if found := re.fullmatch(r"(?s)\s*<think>\n*(.*?)(?:\n*</think>\n*(.*))?", text):
            answer.text, answer.data = found[2] or "", {"reasoning": found[1]} if found[1] else {}
        return [answer]
    if len(ids) == 1 or talker["max_tokens"] == 1:  # transformers fails where no frame is made.
        return [answer, Chunk(), Chunk()]
    codes = _codes(model, {**inputs, **options}, talker)
    with torch.inference_mode():
        samples = model.code2wav(codes)[0, 0].float().cpu().numpy()
    if (read := codes.shape[2] + 1) < len(ids):  # The speech ended before the text.
        text = processor.tokenizer.decode(ids[:read], skip_special_tokens=True).rstrip("\ufffd")
    sound = Chunk(text, audio=Audio.from_samples(samples, SAMPLE_RATE))
    return [answer, Chunk(text, data={"codes": codes[0].T.cpu().numpy()}), sound]


def _codes(model: Any, options: dict[str, Any], talker: Params) -> torch.Tensor:
    """`generate` returns sound with gaps at its seams, so this takes the codes on their way."""
    # The talker looks for this when a prompt has both sound and pictures.
    model.talker.config.audio_config = model.thinker.config.audio_config
    with patch.object(model.code2wav, "chunked_decode") as decode:
        model.generate(
            **options,
            speaker=talker["voice"],
            talker_do_sample=False,
            talker_max_new_tokens=talker["max_tokens"],
            talker_repetition_penalty=talker["repetition_penalty"],
        )
    return decode.call_args.args[0]


def _parts(messages: list[Any], *kinds: str) -> list[dict[str, Any]]:
    parts = (part for each in messages if each["role"] == "user" for part in each["content"])
    return [part for part in parts if part["type"] in kinds]


def _inputs(processor: Any, messages: list[Any]) -> Any:
    clips, heard = _parts(messages, "video"), _parts(messages, "audio", "video")
    return processor(
        text=processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False),
        images=[part["image"] for part in _parts(messages, "image")] or None,
        audio=[part["audio"] for part in heard if "audio" in part] or None,
        videos=[part["video"] for part in clips] or None,
        return_tensors="pt",
        **({"videos_kwargs": dict(clips[0]["options"])} if clips else {}),
    )


def _samples(processor: Any, audio: Audio) -> np.ndarray:
    windows = Windows(processor.feature_extractor.sampling_rate, 30)
    return np.concatenate([*windows.feed(audio), *windows.flush()])


def _clip_part(processor: Any, video: Video, params: Mapping[str, Any]) -> dict[str, Any]:
    """With the frames that the processor chooses itself."""
    clip, chooser, most = Clip(video), processor.video_processor, params["video_max_pixels"]
    depth = chooser.temporal_patch_size
    fps = depth / pair_seconds(clip, params["video_fps"], depth)
    facts = VideoMetadata(clip.count, clip.rate)
    numbers = chooser.sample_frames(facts, fps=fps).tolist() if clip.count >= depth else [0]
    is_heard = clip.has_sound and params["use_audio_in_video"]
    options = {"fps": fps, "use_audio_in_video": is_heard, "cap_pixels_per_frame": False}
    options["size"] = {"shortest_edge": min(LEAST_PIXELS, most), "longest_edge": most}
    frames = np.stack([np.asarray(each) for each in clip.frames(numbers)])
    part = {"type": "video", "video": frames, "options": options}
    return part | {"audio": _samples(processor, Audio(file=video.data))} if is_heard else part


def user_message(
    processor: Any, chunks: list[Chunk], params: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """`params` are the thinker's, which say how a clip is read."""
    parts: list[dict[str, Any]] = []
    for chunk in chunks:
        if chunk.image:
            parts.append({"type": "image", "image": decode_image(chunk.image)})
        if chunk.video:
            parts.append(_clip_part(processor, chunk.video, params))
        if chunk.audio:
            parts.append({"type": "audio", "audio": _samples(processor, chunk.audio)})
    text = "".join(chunk.text for chunk in chunks)
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def _chain(case: Case, stage: str) -> list[str]:
    """The stages up to `stage`, if they are this model's own and nothing comes between them."""
    chain = [stage]
    while (source := case.sources[chain[0]][0]) in case.sources:
        if not case.is_fed_by(chain[0], source):
            return []
        chain.insert(0, source)
    stages = [case.pipeline.stages[name] for name in chain]
    code = map(case.code, chain)
    names = [each.__name__ for each in code if each.__module__.startswith(str(__package__))]
    is_own = names == ["Thinker", "Talker", "Code2Wav"][: len(chain)] and len(chain) <= 3
    is_plain = case.is_fed_by(chain[0]) and not any(each.plugin for each in stages)
    return chain if is_own and is_plain else []


def _run(case: Case, stage: str) -> dict[str, list[Chunk]]:
    if not (chain := _chain(case, stage)):
        return {}
    thinker, talker = case.params[chain[0]], case.params[chain[1]] if chain[1:] else None
    if thinker["temperature"] or thinker["stop"] or not ChatModel.is_plain(thinker):
        return {}
    if talker and (talker["temperature"] or talker["ignore_eos"]):
        return {}
    checkpoint = case.checkpoint(chain[0])
    processor = checkpoint.processor
    messages = [{"role": "system", "content": thinker["system"]}] if thinker["system"] else []
    messages.append(user_message(processor, case.inputs, thinker))
    # transformers reads all of a prompt's clips at one rate, and all with sound or all without.
    if len({str(each["options"]) for each in _parts(messages, "video")}) > 1:
        return {}
    model = checkpoint.load(Qwen3OmniMoeForConditionalGeneration).to(checkpoint.device)
    expected = generate(model, processor, messages, thinker, talker)
    return {name: [chunk] for name, chunk in zip(chain, expected, strict=False)}


REFERENCE = Reference("transformers' generate", _run, args={"dtype": "float32"})
