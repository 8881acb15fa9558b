"""`stagemesh talk` on the real PortAudio, whose ALSA device is two pipes that the test holds."""

import contextlib
import ctypes.util
import fcntl
import os
import re
import select
import signal
import sys
import threading
import time
import wave

import numpy as np
import pytest
import soxr

import meshes
from http_stages import PITCH
from live_stages import EDGES, STAGES, WORD_SECONDS
from meshes import background, cli, eventually, metric, write_pipeline
from paths import ROOT
from stagemesh import launch

# What PortAudio chooses for a device that takes any rate.
RATE = 44100
SECOND = 2 * RATE
BLOCK = SECOND // 50
PAGE = 4096
ALSA = """pcm.default {{
    type asym
    capture.pcm {{
        type file; slave.pcm {{ type null }}; file "/dev/null"; infile "{0}/microphone"
    }}
    playback.pcm {{ type file; slave.pcm {{ type null }}; file "{0}/speaker" }}
}}"""

needs_portaudio = pytest.mark.skipif(
    not ctypes.util.find_library("portaudio"), reason="needs Debian's libportaudio2"
)
running, mesh = meshes.mesh_fixture(
    STAGES | {"answer": {"uses": "talk_stages:recall", "output": "text"}}, EDGES
)


@pytest.fixture(autouse=True)
def ctrl_c_is_not_ignored():
    """A shell's background job ignores it, and so would the programs that it starts."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def question():
    with wave.open(str(ROOT / "examples/question.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        return soxr.resample(samples, file.getframerate(), RATE).tobytes()


def environment(folder, config):
    """PortAudio finds no sound card or server but the test's."""
    (folder / "alsa.conf").write_text(config)
    jack = {"JACK_NO_START_SERVER": "1", "JACK_DEFAULT_SERVER": folder.name}
    return os.environ | jack | {"ALSA_CONFIG_PATH": str(folder / "alsa.conf")}


class Room:
    """The clock of both devices. The speaker waits while `most` bytes of sound have been heard."""

    def __init__(self, folder):
        self.folder = folder
        self.heard = bytearray()
        self.most = float("inf")
        self.quiet_bytes = 0
        self.unsaid = bytearray()
        self.is_open = True
        self.microphone, self.speaker = map(self._pipe, ("microphone", "speaker"))

    def _pipe(self, name):
        os.mkfifo(self.folder / name)
        return os.open(self.folder / name, os.O_RDWR)

    def run(self):
        fcntl.fcntl(self.speaker, fcntl.F_SETPIPE_SZ, PAGE)
        while self.is_open:
            time.sleep(0.002)
            # ALSA takes a short read for a whole one, so the pipe only ever has whole blocks.
            if select.select([], [self.microphone], [], 0)[1]:
                os.write(self.microphone, bytes(self.unsaid[:BLOCK]).ljust(BLOCK, b"\0"))
                del self.unsaid[:BLOCK]
            self._hear()

    def _hear(self):
        if len(self.heard) < self.most and select.select([self.speaker], [], [], 0)[0]:
            if any(sound := os.read(self.speaker, BLOCK)):
                self.heard += sound
                self.quiet_bytes = 0
            else:
                self.quiet_bytes += len(sound)

    def say(self, pcm):
        self.unsaid += pcm
        eventually(lambda: not self.unsaid)

    def output(self, name="out"):
        return (self.folder / name).read_text()


@contextlib.contextmanager
def talking(folder, *flags):
    room = Room(folder)
    clock = threading.Thread(target=room.run)
    env = environment(folder, ALSA.format(folder))
    with open(folder / "out", "w") as out, open(folder / "err", "w") as err:
        clock.start()
        try:
            with background("talk", *flags, env=env, stdout=out, stderr=err) as process:
                eventually(lambda: "Ctrl-C" in room.output("err") or process.poll() is not None)
                assert process.poll() is None, room.output("err")
                yield room, process
        finally:
            room.is_open = False
            clock.join()
            os.close(room.microphone)
            os.close(room.speaker)
            print(room.output(), room.output("err"))


def hang_up(mesh, process):
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 0
    eventually(lambda: not metric(mesh, "stagemesh_live_sessions"))


@needs_portaudio
def test_speech_stops_the_player_and_the_model_keeps_what_was_played(mesh, tmp_path):
    flags = ("--address", mesh.address, "--instructions", "Hi", "--param", "answer.words=200")
    with talking(tmp_path, *flags, "--voice", "high") as (room, process):
        # Played faster than the server's clock, and then not at all, so only talk can know.
        room.most = 8 * SECOND
        room.say(question())
        eventually(lambda: len(room.heard) >= room.most)
        room.say(question())
        kept = int(eventually(lambda: re.search(r"kept=(\d+)\n", room.output()))[1])
        room.most, room.quiet_bytes = float("inf"), 0
        eventually(lambda: room.quiet_bytes > SECOND)
        hang_up(mesh, process)
    assert 8 <= kept * WORD_SECONDS <= 8.5
    assert 8 + WORD_SECONDS <= len(room.heard) / SECOND < 9
    spectrum = np.abs(np.fft.rfft(np.frombuffer(room.heard[:SECOND], "<i2")))
    assert spectrum.argmax() == pytest.approx(2 * PITCH, abs=8)

    asked, answered, asked_again, _ = room.output().splitlines()
    for line in (asked, asked_again):
        assert int(re.fullmatch(r"you: a sound of (\d+) ms", line)[1]) == pytest.approx(3600, 0.1)
    assert answered.startswith("assistant: Hi [2J you:  word word")
    assert "--half-duplex" in room.output("err")
    assert re.search(r"\(interrupted after 8\.\d s\)", room.output("err"))


@needs_portaudio
def test_half_duplex_does_not_listen_while_the_answer_plays(mesh, tmp_path):
    flags = ("--address", mesh.address, "--param", "answer.words=4", "--instructions", "Hi")
    with talking(tmp_path, *flags, "--half-duplex") as (room, process):
        room.most = SECOND
        room.say(question())
        eventually(lambda: len(room.heard) >= room.most)
        room.say(question() + bytes(2 * SECOND))
        room.most, room.quiet_bytes = float("inf"), 0
        eventually(lambda: room.quiet_bytes > SECOND)
        # The echo has to die, and the server's clock to catch up with this quick speaker.
        time.sleep(6 * WORD_SECONDS)
        room.say(question())
        eventually(lambda: "kept=" in room.output())
        hang_up(mesh, process)
    assert room.output().count("you: a sound") == 2
    assert "kept=6\n" in room.output()
    assert "interrupt" not in room.output("err")


@needs_portaudio
def test_a_pipeline_that_cannot_find_turns_ends_the_call(tmp_path):
    with (
        launch(write_pipeline(tmp_path, {"hear": STAGES["hear"]})) as deaf,
        talking(tmp_path, "--address", deaf.address) as (room, process),
    ):
        assert process.wait(30) == 1
    assert "has no detector" in room.output("err")


@pytest.mark.parametrize(
    ("module", "alsa", "flags", "words"),
    [
        ("raise ImportError", "", (), "pip install 'stagemesh[talk]'"),
        ("raise OSError('PortAudio library not found')", "", (), "apt install libportaudio2"),
        pytest.param(
            "",
            "pcm.default { type hw; card 31 }",
            (),
            "this machine has no microphone",
            marks=needs_portaudio,
        ),
        pytest.param(
            "",
            "pcm.default { type null }",
            ("--output-device", "7"),
            "--output-device takes 0 (default)",
            marks=needs_portaudio,
        ),
    ],
)
def test_what_is_missing_is_named_before_a_stage_loads(tmp_path, module, alsa, flags, words):
    env = environment(tmp_path, alsa)
    if module:
        (tmp_path / "sounddevice.py").write_text(module)
        env["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *sys.path])
    (tmp_path / "never.py").write_text("raise SystemExit('it was loaded')")
    pipeline = write_pipeline(tmp_path, {"a": {"uses": "never:stage", "output": "text"}})
    done = cli("talk", pipeline, *flags, env=env)
    assert done.returncode == 2
    assert words in done.stderr
    assert "Traceback" not in done.stderr
