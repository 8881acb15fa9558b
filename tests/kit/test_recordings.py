"""Files as browsers, phones and meeting tools write them."""

import io
import itertools
import socket
import sys
from functools import cache

import av
import numpy as np
import pytest
import soundfile

from paths import ROOT
from sounds import RATE, not_speech, recorded, silence
from stagemesh import Audio, MeshError
from stagemesh_services.media import audio, recording
from stagemesh_services.media.audio import Windows
from stagemesh_services.media.joined import files_in
from voice_kit import encode

FIRST, SECOND = not_speech("melody", 3, 1), not_speech("melody", 3, 2)
FRAGMENTS = {"live": True, "movflags": "empty_moov", "frag_duration": "500000"}
KINDS = {
    "browser": ("webm", "libopus", {"live": True}),
    "webm": ("webm", "libopus", {}),
    "m4a": ("ipod", "aac", {}),
    "safari": ("mp4", "aac", FRAGMENTS),
    "mp4 video": ("mp4", "aac", {"video": "mpeg4"}),
    "mkv video": ("matroska", "flac", {"video": "mpeg4"}),
    "mp3": ("mp3", "libmp3lame", {}),
    "live mp3": ("mp3", "libmp3lame", {"live": True}),
    "aac": ("adts", "aac", {}),
    "ogg": ("ogg", "libopus", {"page_duration": "500000"}),
    "ogg flac": ("ogg", "flac", {}),
    "flac": ("flac", "flac", {}),
    "wav": ("wav", "pcm_s16le", {}),
    "live wav": ("wav", "pcm_mulaw", {"live": True}),
    "caf": ("caf", "alac", {}),
    "aiff": ("aiff", "pcm_s24be", {}),
    "wma": ("asf", "wmav2", {}),
}


@cache
def file_of(kind, second=False):
    """The second differs in its sound, its rate and its channels."""
    format, codec, options = KINDS[kind]
    samples, rate = (np.stack([SECOND, SECOND], 1), 24000) if second else (FIRST, RATE)
    return recorded(samples, format, codec, rate, **options)


def decode(*parts):
    windows = Windows(RATE, 30)
    parts = [Audio(file=each) if isinstance(each, bytes) else each for each in parts]
    return np.concatenate([*(w for each in parts for w in windows.feed(each)), *windows.flush()])


def place(sound, heard):
    """The second at which all of `sound` is in `heard`. A codec may shift it a little."""
    sound = sound[RATE // 4 : -RATE // 4]
    size = 1 << (len(heard) + len(sound)).bit_length()
    match = np.fft.irfft(np.fft.rfft(heard, size) * np.fft.rfft(sound, size).conj())
    at = int(np.abs(match[: len(heard) - len(sound) + 1]).argmax())
    found = heard[at : at + len(sound)]
    assert abs(np.corrcoef(sound, found)[0, 1]) > 0.95 and found.std() > sound.std() / 3
    return pytest.approx(at / RATE - 0.25, abs=0.25)


def refusal(data):
    with pytest.raises(MeshError) as raised:
        decode(data)
    assert raised.value.param == "audio"
    return raised.value.message


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_alone_and_joined_to_others(kind):
    alone = decode(file_of(kind))
    assert (place(FIRST, alone), len(alone) / RATE) == (0, pytest.approx(3, abs=0.15))
    for other in {kind, "mp3", "wav"}:
        joined = decode(file_of(kind) + file_of(other, second=True))
        assert (place(FIRST, joined), place(SECOND, joined)) == (0, 3)


@pytest.mark.parametrize("kind", sorted(set(KINDS) - {"live wav"}))
def test_a_stream_with_no_tag_is_found_after_another_file(kind):
    mp3 = recorded(SECOND, "mp3", "libmp3lame", 44100, live=True, id3v2_version="0")
    for bare in (mp3, file_of("aac", second=True)):
        joined = decode(file_of(kind) + bare)
        assert (place(FIRST, joined), place(SECOND, joined)) == (0, 3)


@pytest.mark.parametrize(("format", "options"), [("wav", {}), ("mp4", FRAGMENTS), ("caf", {})])
def test_mp3_inside_another_file_is_not_taken_for_a_second(format, options):
    data = recorded(FIRST, format, "libmp3lame", 44100, **options)
    assert list(files_in(data)) == [data]


@pytest.mark.parametrize("format", ["WAV", "RF64", "W64", "AIFF", "AU", "CAF"])
def test_a_file_that_its_recorder_never_closed(format):
    file = io.BytesIO()
    with soundfile.SoundFile(file, "w", RATE, 1, format=format) as recorder:
        recorder.write(FIRST)
        unclosed = file.getvalue()
    assert unclosed != file.getvalue()
    assert np.array_equal(decode(unclosed), decode(file.getvalue()))


@pytest.mark.parametrize(("riff", "samples"), [(8192, 8192), (0, 96000), (10**8, 10**8)])
def test_a_wav_whose_header_overstates_it(riff, samples):
    wav = bytearray(encode(FIRST))
    for at, more in ((4, riff), (40, samples)):
        wav[at : at + 4] = (int.from_bytes(wav[at : at + 4], "little") + more).to_bytes(4, "little")
    assert np.array_equal(decode(bytes(wav)), decode(encode(FIRST)))


def test_tags_and_padding_around_mp3s():
    first, second = (encode(each, "MP3", rate=44100) for each in (FIRST, SECOND))
    old_tag = b"TAG" + b"a title".ljust(125, b"\0")
    # A tag may hold anything, even another file.
    tag = b"ID3\4\0\0\0\0\x20\0" + (b"GEOB" + file_of("wav")[:2000]).ljust(4096, b"\0")
    heard = decode(tag + bytes(300) + first + old_tag + tag + second + old_tag + bytes(9000))
    assert (place(FIRST, heard), place(SECOND, heard)) == (0, 3)


def test_a_wav_whose_header_counts_only_its_first_part():
    pcm = Audio.from_samples(FIRST, RATE).pcm
    assert place(FIRST, decode(encode(FIRST[:1000]) + pcm[2000:])) == 0
    assert len(decode(encode(FIRST) + b"LIST\x20\0\0\0" + b"x" * 32)) == len(FIRST)


def remuxed(data, format, shift=lambda seconds: 0, **options):
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format, options) as target:
        streams = [target.add_stream_from_template(each, opaque=True) for each in source.streams]
        for packet in source.demux():
            if packet.size:
                moved = int(shift(packet.pts * packet.time_base) / packet.time_base)
                packet.pts = packet.dts = packet.pts + moved
                packet.stream = streams[packet.stream_index]
                target.mux(packet)
    return file.getvalue()


def test_amr_alone_and_in_3gp():
    # FFmpeg comes without an encoder for it, but any bits are a frame of 20 ms.
    chance = np.random.default_rng(0)
    amr = b"#!AMR\n" + b"".join(b"\x3c" + chance.bytes(31) for _ in range(100))
    heard = decode(amr)
    assert len(heard) == 2 * RATE and heard.any()
    assert np.array_equal(decode(remuxed(amr, "3gp")), heard)


def test_a_time_when_nothing_was_recorded_is_silence():
    whole = recorded(np.concatenate([FIRST, SECOND]), "webm", "libopus")
    heard = decode(remuxed(whole, "webm", lambda seconds: 10 * (seconds >= 3)))
    assert (place(FIRST, heard), place(SECOND, heard)) == (0, 13)


@pytest.mark.parametrize(
    ("format", "codec"), [("matroska", "flac"), ("mp4", "aac"), ("ogg", "libopus")]
)
def test_tracks_are_mixed(format, codec):
    later = np.concatenate([silence(3), SECOND])
    heard = decode(recorded([FIRST, np.stack([later, later], 1)], format, codec, RATE))
    assert (place(FIRST, heard), place(SECOND, heard)) == (0, 3)


def test_a_dubbing_is_not_mixed_in():
    film = recorded([FIRST, SECOND], "matroska", "flac", RATE, languages=["eng", "spa"])
    assert place(FIRST, decode(film)) == 0


@pytest.mark.parametrize("signs", [(1, -1), (-0.8, 1), (1, -1, 1, -1, 1, -1, 1, -1)])
def test_channels_that_cancel(signs):
    channels = FIRST[:, None] * np.float32(signs)
    pcm = Audio.from_samples(channels, RATE).pcm
    pieces = [
        Audio(pcm=pcm[at : at + 999], sample_rate=RATE, channels=len(signs))
        for at in range(0, len(pcm), 999)
    ]
    assert place(FIRST, decode(*pieces)) == 0
    assert place(FIRST, decode(recorded(channels, "flac", "flac", 48000))) == 0


def test_channels_that_cancel_only_for_a_time_or_under_a_hum():
    left, right = np.concatenate([FIRST, SECOND / 20]), np.concatenate([FIRST, -SECOND / 20])
    heard = decode(Audio.from_samples(np.stack([left, right], 1), RATE))
    assert np.abs(heard - left)[np.r_[: 2 * RATE, 4 * RATE : 6 * RATE]].max() < 1e-3

    time = np.arange(RATE) / RATE
    hum, voice = np.sin(100 * np.pi * time) / 2, np.sin(2400 * np.pi * time) / 10
    heard = decode(Audio.from_samples(np.stack([hum + voice, hum - voice], 1), RATE))
    assert np.abs(np.fft.rfft(heard)[[50, 1200]]) / 8000 == pytest.approx([0.5, 0.1], rel=0.1)


@pytest.mark.parametrize(
    "kind", ["webm", "m4a", "mkv video", "mp3", "ogg flac", "flac", "wav", "caf", "aiff", "wma"]
)
def test_a_file_that_is_shorter_than_it_states_is_refused(kind):
    assert "cannot decode" in refusal(file_of(kind)[: len(file_of(kind)) // 2])


@pytest.mark.parametrize("kind", ["browser", "safari", "live mp3", "aac", "live wav"])
def test_a_live_recording_may_stop_anywhere(kind):
    assert place(FIRST[:RATE], decode(file_of(kind)[: len(file_of(kind)) // 2])) == 0


@pytest.mark.parametrize(
    "kind", ["browser", "webm", "m4a", "safari", "mp3", "aac", "ogg", "flac", "caf", "wma"]
)
def test_damage_in_the_middle_is_refused(kind):
    data = bytearray(file_of(kind))
    data[len(data) // 3 : len(data) * 2 // 3] = bytes(len(data) * 2 // 3 - len(data) // 3)
    assert "damaged" in refusal(bytes(data))


def test_flipped_bytes_are_never_a_crash():
    chance = np.random.default_rng(0)
    for kind, _ in itertools.product(KINDS, range(4)):
        data = np.frombuffer(file_of(kind), np.uint8).copy()
        data[chance.integers(0, 600, 3)] = chance.integers(0, 256, 3)
        try:
            assert np.isfinite(decode(data.tobytes(), Audio.from_samples(FIRST, RATE))).all()
        except MeshError as error:
            assert error.param == "audio"


@pytest.mark.parametrize("kind", ["browser", "live mp3", "ogg"])
def test_too_long_a_file_is_refused_before_its_first_window(kind, monkeypatch):
    monkeypatch.setattr(audio, "MAX_TURN_HOURS", 5 / 3600)
    assert len(next(Windows(RATE, 1).feed(Audio(file=file_of(kind)))))
    with pytest.raises(MeshError, match="the limit is"):
        next(Windows(RATE, 1).feed(Audio(file=file_of(kind) * 2)))


def test_a_small_file_that_spans_hours_is_refused():
    long = remuxed(file_of("webm"), "webm", lambda seconds: 7 * 3600 * (seconds > 1), live="1")
    with pytest.raises(MeshError, match=r"7\.0 hours or more"):
        next(Windows(RATE, 1).feed(Audio(file=long)))


def test_a_large_live_file_is_refused_without_counting_its_packets(monkeypatch):
    live = recorded(np.tile(FIRST, 12), "matroska", "pcm_s16le", RATE, live=True)
    assert len(decode(live)) == 12 * len(FIRST)
    monkeypatch.setattr(audio, "MAX_TURN_HOURS", 10 / 3600)
    monkeypatch.delattr(recording, "_measure")
    assert "the limit is" in refusal(live)


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(file_of("wav"))
    script = b"ffconcat version 1.0\nfile private.wav\n"
    with av.open(io.BytesIO(script)) as unguarded:
        assert next(unguarded.decode(audio=0)).samples
    assert "cannot decode" in refusal(script)

    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.aac"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{url}\n#EXT-X-ENDLIST\n"
        assert "cannot decode" in refusal(playlist.encode())
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_file_without_sound_is_named():
    assert "has no sound" in refusal((ROOT / "tests/data/cases/word.gif").read_bytes())


def test_without_pyav_pcm_is_heard_and_a_file_says_what_to_install(monkeypatch):
    wav = file_of("wav")
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install 'stagemesh[audio]'" in refusal(wav)
    assert place(FIRST, decode(Audio.from_samples(FIRST, RATE))) == 0
