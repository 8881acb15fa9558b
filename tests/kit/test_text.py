import asyncio
import random

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

import tiny
from stagemesh import Chunk
from stagemesh_services.kit.text import Detokenizer, StopStrings, text_chunks

PIECES = ["a", "word", " word", " ", "  ", "\n", "é", "日本語", "👩‍👩‍👧", "<s>", "."]


def byte_level():
    """With tokens that end one character and start the next, as large vocabularies have."""
    tokenizer = tiny.byte_tokenizer().backend_tokenizer
    vocab = tokenizer.get_vocab()
    merges = [tuple(tokenizer.encode(pair).tokens[2:4]) for pair in ("日本", "本語", "語日")]
    for merge in merges:
        vocab.setdefault("".join(merge), len(vocab))
    tokenizer.model = models.BPE(vocab, merges)
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


def sentencepiece():
    """Spaces belong to the next word, the first is trimmed, and the rest falls back to bytes."""
    names = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {name: index for index, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


def stream(decode, ids, before=()):
    detokenizer = Detokenizer(decode, list(before))
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_streamed_text_equals_the_whole_and_splits_no_character(make):
    tokenizer, rng = make(), random.Random(0)
    texts = ["".join(rng.choices(PIECES, k=20)) for _ in range(300)]
    for text in [*texts, "日本語" * 40]:
        ids = tokenizer.encode(text).ids
        streamed = "".join(stream(tokenizer.decode, ids))
        assert streamed == tokenizer.decode(ids)
        assert "\ufffd" not in streamed


def test_bytes_that_are_not_text_come_out_as_a_whole_decode_has_them():
    tokenizer, rng = byte_level(), random.Random(0)
    for _ in range(300):
        ids = rng.choices(range(rng.choice([0, 130]), tokenizer.get_vocab_size()), k=60)
        assert "".join(stream(tokenizer.decode, ids)) == tokenizer.decode(ids)


class Loud(PreTrainedTokenizerFast):
    def decode(self, *args, **options):
        return super().decode(*args, **options).upper()


class LoudWithin(PreTrainedTokenizerFast):
    def _decode(self, *args, **options):
        return super()._decode(*args, **options).upper()


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
@pytest.mark.parametrize("kind", [PreTrainedTokenizerFast, Loud, LoudWithin])
@pytest.mark.parametrize("holder", [list, np.array])
@pytest.mark.parametrize("tag", ["", "<s>"])
def test_chunks_have_the_text_that_the_tokenizers_own_class_gives(make, kind, holder, tag):
    tokenizer = kind(tokenizer_object=make())
    ids = tokenizer.encode("a word<s> 日本語 . a", add_special_tokens=False)
    shown = tokenizer.encode(tag, add_special_tokens=False)

    async def written():
        for token in ids:
            yield Chunk(token_ids=holder([token]))
        yield Chunk(finish_reason="length")

    async def read():
        chunks = text_chunks(tokenizer, written(), shown=shown)
        return "".join([chunk.text async for chunk in chunks])

    expected = f"a word{tag} 日本語 . a"
    assert asyncio.run(read()) == (expected.upper() if "Loud" in kind.__name__ else expected)


def test_a_continuation_keeps_its_first_space():
    tokenizer = sentencepiece()
    first, second = tokenizer.encode("a a").ids
    assert stream(tokenizer.decode, [second], before=[first]) == [" a", ""]


def test_the_work_for_a_token_does_not_grow():
    tokenizer, lengths = byte_level(), []

    def decode(ids):
        lengths.append(len(ids))
        return tokenizer.decode(ids)

    broken = tokenizer.encode("é").ids[:1]
    for unit in (broken, *(tokenizer.encode(text).ids for text in ("a", "<s>", "日本語" * 99))):
        stream(decode, unit * (2000 // len(unit)))
    assert max(lengths) < 20


def test_stop_strings_never_leak_however_the_text_is_cut():
    rng = random.Random(0)
    for _ in range(2000):
        stops = ["".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(2)]
        parts = ["".join(rng.choices("abc", k=rng.randint(0, 3))) for _ in range(8)]
        finder, seen, sent = StopStrings(stops), "", ""
        for index, part in enumerate(parts):
            seen += part
            sent += finder.push(part, last=index == 7)
            starts = [seen.find(stop) for stop in stops if stop in seen]
            assert finder.found == bool(starts)
            if starts:
                break
        assert sent == seen[: min(starts, default=None)]


def test_text_that_cannot_start_a_stop_string_is_not_held():
    finder = StopStrings(["END"])
    assert [finder.push(text, last=False) for text in ("the E", "N", "Z")] == ["the ", "", "ENZ"]
