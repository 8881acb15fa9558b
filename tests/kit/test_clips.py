"""Videos as people save them give the frames that a player shows, and no other gives any."""

import asyncio
import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest

from clips import HEIGHT, WIDTH, filmed, noise, number_of, numbered
from sounds import recorded
from stagemesh import MeshError, Video
from stagemesh_services.kit import Clip
from stagemesh_services.media import footage, upright, video

FRAGMENTS = {"live": True, "movflags": "frag_keyframe+empty_moov"}
SHORT_RUNS = {"g": "8", "sc_threshold": "0"}
FILES = {
    "mp4": {},
    "mp4 for the web": {"live": True, "movflags": "empty_moov+frag_every_frame"},
    "fragmented mp4": {**FRAGMENTS, "settings": SHORT_RUNS},
    "open runs": {"settings": {"x264-params": "keyint=8:open-gop=1:b-adapt=0:scenecut=0"}},
    "no whole key frames": {"settings": {"x264-params": "keyint=8:intra-refresh=1"}},
    "hevc": {"format": "mov", "codec": "libx265", "settings": {"x265-params": "keyint=8:log=0"}},
    "webm": {"format": "webm", "settings": {"g": "8"}},
    "live webm": {"format": "webm", "live": True},
    "vp9": {"format": "webm", "codec": "libvpx-vp9", "settings": {"deadline": "realtime"}},
    "mkv": {"format": "matroska", "settings": SHORT_RUNS},
    "avi": {"format": "avi", "codec": "mpeg4"},
    "avi with later frames first": {"format": "avi", "codec": "libx264"},
    "webcam avi": {"format": "avi", "codec": "mjpeg"},
    "transport stream": {"format": "mpegts", "codec": "libx264", "settings": SHORT_RUNS},
    "gif": {"format": "gif"},
    "late start": {"format": "matroska", "output_ts_offset": "7200"},
    "late mp4": {"output_ts_offset": "5"},
    "with sound": {"sound": np.zeros(48_000)},
}


def seen(file, numbers=None):
    clip = Clip(file)
    return list(map(number_of, clip.frames(range(clip.count) if numbers is None else numbers)))


def refusal(data):
    with pytest.raises(MeshError) as caught:
        seen(Video(data))
    assert (caught.value.code.name, caught.value.param) == ("INVALID_ARGUMENT", "video")
    return caught.value.message


def packets_of(file):
    with av.open(io.BytesIO(file.data)) as opened:
        return [(each.pos, each.size) for each in opened.demux(video=0) if each.size]


@pytest.mark.parametrize("kind", FILES)
def test_every_kind_of_file_gives_the_frames_asked_for(kind):
    file = filmed(**FILES[kind])
    clip = Clip(file)
    assert (clip.count, clip.rate, clip.seconds, clip.size) == (30, 10, 3, (WIDTH, HEIGHT))
    assert clip.has_sound == (kind == "with sound")
    for numbers in (range(30), [0, 29], [7, 7, 8, 23], [15], [18, 27]):
        assert seen(file, numbers) == list(numbers)


@pytest.mark.parametrize("format", ["mp4", "webm"])
@pytest.mark.parametrize("rate", [30, Fraction(30000, 1001)])
def test_a_steady_rate_is_exact_though_the_times_are_rounded(format, rate):
    clip = Clip(filmed(61, format, rate=rate))
    assert (clip.count, clip.rate) == (61, pytest.approx(float(rate), rel=1e-6))


@pytest.mark.parametrize("how", [{}, FRAGMENTS, {"format": "webm", "live": True}])
def test_a_varying_rate_gives_what_is_on_screen_at_each_time(how):
    file = filmed(8, times=[0, 0.1, 0.2, 0.3, 2.5, 2.6, 4, 4.1], settings={"bf": "0"}, **how)
    clip = Clip(file)
    assert clip.rate == 30 and 4.1 < clip.seconds < 4.3
    assert seen(file, [0, 3, 30, 74, 75, 119, 120, clip.count - 1]) == [0, 1, 3, 3, 4, 5, 6, 7]


def test_frames_that_begin_after_the_sound_keep_their_times():
    file = filmed(3, "webm", times=[1, 1.1, 1.2], sound=np.zeros(24_000))
    assert seen(file, [0, 31, 34, 37]) == [0, 0, 1, 2]


def test_frames_that_an_edit_trims_are_not_shown():
    assert seen(filmed(output_ts_offset="-0.5")) == list(range(5, 30))


def edited(file, *spans):
    """Shows only those spans of frames, as QuickTime saves an MP4 with parts removed or moved."""
    data = bytearray(file.data)
    at = data.rfind(b"elst") - 4
    size, _, _, _, length, delay = struct.unpack_from(">I4sIIII", data, at)
    with av.open(io.BytesIO(file.data)) as opened:
        count, ticks = opened.streams[0].frames, opened.streams[0].duration
    entries = b"".join(
        struct.pack(">III", len(s) * length // count, delay + s[0] * ticks // count, 1 << 16)
        for s in spans
    )
    data[at + 12 : at + size] = len(spans).to_bytes(4) + entries
    for name in (b"elst", b"edts", b"trak", b"moov"):
        box = slice(start := data.rfind(name, 0, at + 8) - 4, start + 4)
        data[box] = (int.from_bytes(data[box]) + 16 + len(entries) - size).to_bytes(4)
    return Video(bytes(data))


@pytest.mark.parametrize(
    "spans",
    [
        (range(5), range(45, 55)),
        (range(5), range(20, 25)),
        (range(40, 45), range(10, 15)),
        (range(3, 8), range(25, 35), range(50, 55)),
    ],
)
def test_an_edit_that_removes_or_moves_parts_gives_the_frames_that_are_left(spans):
    file = edited(filmed(60, settings={"g": "30", "sc_threshold": "0", "bf": "0"}), *spans)
    wanted = [number for span in spans for number in span]
    assert seen(file) == wanted
    assert seen(file, [1, 7, len(wanted) - 1]) == [wanted[1], wanted[7], wanted[-1]]


def test_a_last_frame_is_seen_however_briefly_it_is_shown():
    file = filmed(4, "webm", rate=200, times=[0, 0.1, 0.2, 2.005])
    assert seen(file)[-2:] == [2, 3]


def test_a_fragmented_file_may_have_chapters():
    data = io.BytesIO()
    options = {"movflags": "frag_keyframe+delay_moov"}
    with av.open(io.BytesIO(filmed(3).data)) as source, av.open(data, "w", "mp4", options) as file:
        stream = file.add_stream_from_template(source.streams[0])
        chapter = {"id": 1, "start": 0, "end": 1, "time_base": Fraction(1, 10)}
        file.set_chapters([chapter | {"metadata": {"title": "Start"}}])
        for packet in filter(lambda each: each.size, source.demux()):
            packet.stream = stream
            file.mux(packet)
    assert seen(Video(data.getvalue())) == [0, 1, 2]


def test_one_frame_is_a_clip():
    assert seen(filmed([numbered(9)])) == [9]


@pytest.mark.parametrize("format", ["mp4", "matroska"])
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_phones_rotation_is_applied(format, turns, mirrored):
    wanted = numbered(5)
    stored = np.rot90(wanted[:, ::-1] if mirrored else wanted, -turns).copy()
    file = filmed([stored], format, adjust=lambda s: s.set_display_rotation(90 * turns, mirrored))
    [picture] = Clip(file).frames([0])
    assert np.abs(np.asarray(picture, int) - wanted).mean() < 6


def test_pixels_that_are_not_square_are_stretched_and_then_turned():
    def adjust(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(90)

    file = filmed([np.rot90(numbered(5), -1)[:, ::2].copy()], adjust=adjust)
    assert (Clip(file).size, seen(file)) == ((WIDTH, HEIGHT), [5])


@pytest.mark.parametrize(("matrix", "number"), [("ITU601", 6), ("ITU709", 1)])
@pytest.mark.parametrize("levels", [1, 2], ids=["limited", "full"])
@pytest.mark.parametrize("codec", ["libx264", "libvpx-vp9", "libvpx"])
def test_colours_follow_the_files_matrix_and_range(codec, matrix, number, levels):
    def adjust(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = number, levels

    colours = {"dst_colorspace": matrix, "dst_color_range": levels}
    file = filmed(1, "matroska", codec, adjust=adjust, colours=colours, settings={"crf": "4"})
    [picture] = Clip(file).frames([0])
    assert picture.getpixel((30, 50)) == pytest.approx((200, 30, 30), abs=4)


def test_a_phones_high_range_is_mapped_to_the_usual_one():
    def adjust(stream):
        stream.pix_fmt, stream.codec_context.color_primaries = "yuv420p10le", 9
        stream.codec_context.color_trc = 18

    # In HLG, white paper is at three quarters of the range.
    [picture] = Clip(filmed([np.full((64, 64, 3), 191, np.uint8)], adjust=adjust)).frames([0])
    assert min(picture.getpixel((9, 9))) > 205
    [converter] = upright._spare
    [picture] = Clip(filmed([np.zeros((64, 64, 3), np.uint8)], adjust=adjust)).frames([0])
    assert max(picture.getpixel((9, 9))) < 9 and list(upright._spare) == [converter]


def test_a_size_that_changes_is_fitted_into_the_first():
    parts = [
        filmed([numbered(n, *size)] * 5, "mpegts", "libx264", output_ts_offset=str(1 + n / 2))
        for n, size in enumerate([(WIDTH, HEIGHT), (2 * WIDTH, 2 * HEIGHT)])
    ]
    data = io.BytesIO()
    with av.open(data, "w", "matroska") as joined:
        for part in parts:
            with av.open(io.BytesIO(part.data)) as source:
                if not joined.streams:
                    stream = joined.add_stream_from_template(source.streams[0])
                for packet in filter(lambda each: each.size, source.demux()):
                    packet.stream = stream
                    joined.mux(packet)
    pictures = list(Clip(Video(data.getvalue())).frames([6, 9]))
    assert [(each.size, number_of(each)) for each in pictures] == [((WIDTH, HEIGHT), 1)] * 2


@pytest.mark.parametrize("kind", FILES)
def test_a_cut_file_is_refused(kind):
    file = filmed(**FILES[kind])
    inside = [at + size // 2 for at, size in packets_of(file)[1::7] if at]
    for end in (0, 3, 40, *inside):
        assert "damaged or cut short" in refusal(file.data[:end]), end


@pytest.mark.parametrize("kind", ["mp4", "webm", "mkv", "avi", "fragmented mp4"])
def test_a_cut_between_frames_is_refused_where_the_file_shows_it(kind):
    file = filmed(**FILES[kind])
    assert "damaged or cut short" in refusal(file.data[: sum(packets_of(file)[-2])])


def test_a_transport_stream_that_is_cut_between_packets_is_refused_whichever_frames_are_wanted():
    file = filmed(noise(30), **FILES["transport stream"])
    at, size = packets_of(file)[-2]
    with pytest.raises(MeshError, match="damaged or cut short"):
        seen(Video(file.data[: (at + size // 2) // 188 * 188]), [0])


@pytest.mark.parametrize("kind", ["mp4", "fragmented mp4", "live webm", "mkv", "transport stream"])
def test_a_hole_or_a_second_file_is_refused(kind):
    data = filmed(noise(30), **FILES[kind]).data
    hole = slice(len(data) // 2, len(data) * 5 // 8)
    for changed in (data[: hole.start] + bytes(len(data[hole])) + data[hole.stop :], data * 2):
        assert "damaged or cut short" in refusal(changed)


def test_a_fragment_whose_table_is_lost_is_refused():
    data = filmed(**FILES["fragmented mp4"]).data
    assert "fragments is not whole" in refusal(b"free".join(data.rsplit(b"trun", 1)))


def test_what_a_phone_adds_after_the_file_is_ignored():
    assert seen(Video(filmed(3).data + b"\0\0\1\x0aImage_UTC_Data1700000000000SEFT")) == [0, 1, 2]


def test_other_files_are_refused_and_a_playlist_opens_nothing(tmp_path, monkeypatch):
    (tmp_path / "own.ts").write_bytes(filmed(**FILES["transport stream"]).data)
    monkeypatch.chdir(tmp_path)
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nown.ts\n#EXT-X-ENDLIST\n"
    for data in (b"words", b"ffconcat version 1.0\nfile own.ts\n", playlist):
        assert "Send a whole MP4" in refusal(data)
    assert "has no frames" in refusal(recorded(np.zeros(16_000), "mp4", "aac"))


def test_a_clip_past_a_limit_is_refused_with_none_of_it_decoded(monkeypatch):
    monkeypatch.setattr(video, "_whole", pytest.fail)
    for how in ({}, {"format": "webm", "live": True}):
        assert "the limit is 3600" in refusal(filmed(2, times=[0, 4000], **how).data)
    large = filmed([np.zeros((4112, 4112, 3), np.uint8)], settings={"preset": "ultrafast"})
    assert "4112x4112 pixels a frame; the limit is 16,777,216" in refusal(large.data)
    monkeypatch.setattr(footage, "MAX_FRAMES", 20)
    for kind in ("mp4", "live webm"):
        assert "more than 20 frames" in refusal(filmed(**FILES[kind]).data)


@pytest.fixture
def decoded(monkeypatch):
    """The times of the frames that have been decoded."""
    times, whole = [], video._whole
    monkeypatch.setattr(video, "_whole", lambda frame: times.append(frame.time) or whole(frame))
    return times


def test_only_the_runs_with_a_wanted_frame_are_decoded_or_count(decoded, monkeypatch):
    monkeypatch.setattr(video, "MAX_DECODED_PIXELS", 20 * WIDTH * HEIGHT)
    assert seen(filmed(200, settings=SHORT_RUNS), [2, 100, 193]) == [2, 100, 193]
    assert len(decoded) < 20
    clip = Clip(filmed(200, settings={"sc_threshold": "0"}))
    decoded.clear()
    with pytest.raises(MeshError, match="pixels to decode"):
        list(clip.frames([2, 100]))
    assert not decoded


def test_frames_are_encoded_in_groups_and_in_order():
    async def encode(numbers):
        await asyncio.sleep(0.01 * (numbers[0] % 3))
        return numbers

    work = Clip(filmed()).encode(range(30), lambda *pair: list(map(number_of, pair)), encode, 2)
    assert asyncio.run(work) == [[n, n + 1] for n in range(0, 30, 2)]


@pytest.mark.parametrize("numbers", [[0, 1, 2], [5, 4], [-1, 0]])
def test_numbers_that_fall_or_leave_a_group_short_are_the_stages_mistake(numbers):
    with pytest.raises(ValueError, match="frames"):
        asyncio.run(Clip(filmed(6)).encode(numbers, lambda *pair: 0, asyncio.sleep, 2))


@pytest.mark.parametrize("end", [asyncio.CancelledError, ZeroDivisionError])
def test_decoding_waits_for_the_encoder_and_stops_with_it(decoded, monkeypatch, end):
    monkeypatch.setattr(video, "_decoders", pool := video.ThreadPoolExecutor(1))
    clip, begun = Clip(filmed(200)), []

    async def run():
        is_full = asyncio.Event()

        async def encode(number):
            begun.append(number)
            if len(begun) == video._MOST_AHEAD:
                is_full.set()
                assert end is asyncio.CancelledError or 1 / 0
            await asyncio.Event().wait()

        task = asyncio.ensure_future(clip.encode(range(200), number_of, encode))
        await is_full.wait()
        if end is asyncio.CancelledError:
            task.cancel()
        with pytest.raises(end):
            await task
        await asyncio.to_thread(pool.shutdown)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(run())
    assert begun == list(range(8)) and len(decoded) < 12
