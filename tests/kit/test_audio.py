import struct

import numpy as np
import pytest
from grpc import StatusCode

from stagemesh import Audio, MeshError
from stagemesh_services.media import audio
from stagemesh_services.media.audio import Windows
from stagemesh_services.models.whisper import may_hold_speech
from voice_kit import RATE, encode

TIME = np.arange(12 * RATE) / RATE
# A sweep, so that a sample out of place shows. It is longer than one block of decoding.
SWEEP = (0.5 * np.sin(2 * np.pi * (200 + 20 * TIME) * TIME)).astype(np.float32)
NOISE = np.random.default_rng(0).normal(0, 0.1, len(TIME)).astype(np.float32)


def windows_of(*parts):
    windows = Windows(RATE, 30)
    return [window for part in parts for window in windows.feed(part)] + windows.flush()


def decode(data):
    return np.concatenate(windows_of(Audio(file=data)))


def assert_close(samples, expected, tolerance=0.01):
    assert abs(len(samples) - len(expected)) <= 1
    size = min(len(samples), len(expected)) - 500
    assert np.abs(samples[500:size] - expected[500:size]).max() < tolerance


@pytest.mark.parametrize(
    ("format", "subtype", "rate"),
    [
        *[("WAV", each, RATE) for each in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "DOUBLE")],
        ("WAV", "FLOAT", 96000),
        ("WAV", "ULAW", 8000),
        ("WAV", "ALAW", 8000),
        ("WAVEX", "PCM_24", 11025),
        ("RF64", "PCM_16", 22050),
        ("FLAC", "PCM_24", 44100),
        ("MP3", None, RATE),
        ("MP3", None, 44100),
        ("OGG", "VORBIS", 32000),
        ("OGG", "OPUS", 24000),
    ],
)
def test_formats_decode_to_the_same_mono_samples(format, subtype, rate):
    stereo = np.stack([SWEEP, np.zeros_like(SWEEP)], axis=1)
    assert_close(decode(encode(stereo, format, subtype, rate)), SWEEP / 2, 0.06)


@pytest.mark.parametrize("riff", [0, 36, 0xFFFFFFFF])
@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_wav_written_to_a_pipe(riff, size):
    wav = encode(SWEEP)
    header = b"RIFF" + struct.pack("<I", riff) + wav[8:36] + b"LIST\4\0\0\0INFO"
    assert_close(decode(header + b"data" + struct.pack("<I", size) + wav[44:]), SWEEP)


def flac_claiming(frames):
    flac = bytearray(encode(SWEEP, "FLAC"))
    flac[22:26] = frames.to_bytes(4, "big")
    return bytes(flac)


def test_flac_written_to_a_pipe():
    assert_close(decode(flac_claiming(0)), SWEEP)


@pytest.mark.parametrize("rate", [8000, RATE, 44100])
@pytest.mark.parametrize("channels", [1, 2])
def test_mp3_written_to_a_pipe_keeps_its_end(rate, channels):
    # Costly frames and then cheap ones, so that a length guessed from the first falls short.
    sound = np.concatenate([NOISE[:RATE], np.zeros(3 * RATE, np.float32), SWEEP[:RATE]])
    mp3 = encode(np.tile(sound[:, None], channels), "MP3", rate=rate, bitrate_mode="VARIABLE")
    id3 = b"ID3\4\0\0\0\0\1\0" + bytes(128)
    samples = decode(id3 + mp3[mp3.index(mp3[:2], mp3.index(b"Xing") + 120) :])
    assert len(sound) <= len(samples) < len(sound) + RATE // 2
    assert samples[-RATE // 2 :].std() > 0.2


def test_chained_ogg_streams_are_all_read():
    chained = encode(SWEEP, "OGG") + encode(-SWEEP, "OGG")
    assert_close(decode(chained), np.concatenate([SWEEP, -SWEEP]), 0.4)


def test_pcm_may_be_split_anywhere():
    pcm = encode(np.stack([SWEEP, SWEEP], axis=1), "RAW", "PCM_16", 44100)
    parts = [
        Audio(pcm=pcm[at : at + 1001], sample_rate=44100, channels=2)
        for at in range(0, len(pcm), 1001)
    ]
    assert_close(np.concatenate(windows_of(*parts)), SWEEP)


def test_rate_and_format_may_change_within_a_turn():
    parts = Audio(file=encode(SWEEP, rate=8000)), Audio.from_samples(SWEEP, RATE)
    (window,) = windows_of(*parts)
    assert_close(window[: len(SWEEP)], SWEEP)
    assert_close(window[len(SWEEP) :], SWEEP)


def test_long_audio_is_cut_in_its_pauses_and_loses_nothing():
    sound = np.tile(np.concatenate([SWEEP[: 7 * RATE], NOISE[: RATE // 3] / 20]), 14)
    windows = windows_of(Audio(file=encode(sound, subtype="FLOAT")))
    assert len(windows) == 4
    assert all(len(window) <= 30 * RATE for window in windows)
    assert all(np.abs(window[-RATE // 20 :]).max() < 0.05 for window in windows[:-1])
    assert_close(np.concatenate(windows), sound, 1e-6)


def test_empty_audio_has_no_windows():
    assert windows_of(Audio(), Audio(sample_rate=RATE), Audio(file=encode(SWEEP[:0]))) == []


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (Audio(file=b"this is not audio" * 9), "Format not recognised"),
        (Audio(file=encode(SWEEP)[:30]), "cannot decode"),
        (Audio(file=encode(SWEEP, "FLAC")[:20000]), "cannot decode"),
        (Audio(file=b"ID3"), "cannot decode"),
        (Audio(file=encode(SWEEP * np.nan, subtype="FLOAT")), "NaN"),
        (Audio(file=flac_claiming(7 * 3600 * RATE)), "7.0 hours or more; the limit is 6"),
        (Audio(pcm=bytes(64)), "sample rate is 0 Hz"),
        (Audio(pcm=bytes(64), sample_rate=16), "sample rate is 16 Hz"),
        (Audio(pcm=bytes(64), sample_rate=RATE, channels=0), "at least one channel"),
    ],
)
def test_bad_audio_is_refused_with_its_cause(bad, cause):
    with pytest.raises(MeshError, match=cause) as raised:
        windows_of(bad)
    assert (raised.value.code, raised.value.param) == (StatusCode.INVALID_ARGUMENT, "audio")


def test_the_limit_counts_a_whole_turn_and_files_of_unknown_length(monkeypatch):
    monkeypatch.setattr(audio, "MAX_TURN_HOURS", 20 / 3600)
    for part in (Audio.from_samples(SWEEP, RATE), Audio(file=flac_claiming(0))):
        assert windows_of(part)
        with pytest.raises(MeshError, match="the limit is"):
            windows_of(part, part)


def test_steady_sound_is_not_speech():
    for steady in (0 * NOISE, 0 * NOISE + 0.5, NOISE, SWEEP, NOISE[:10]):
        assert not may_hold_speech(steady, RATE)
    assert may_hold_speech(NOISE * np.sin(10 * TIME) / 100, RATE)
