"""Talk with a pipeline, through this machine's microphone and speaker."""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
import threading
from dataclasses import replace

from grpc import StatusCode

from stagemesh.client.calls import Call
from stagemesh.errors import MeshError
from stagemesh.telemetry.plain_text import one_line
from stagemesh_coordinator.cli import sending, sound_devices
from stagemesh_coordinator.cli.sound_devices import DeviceLost, Microphone, Speaker

# What a terminal would obey, or would take as a new line or a change of direction.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_ECHO = "Without headphones the answer can interrupt itself; --half-duplex prevents that."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sending.add_mesh_arguments(parser)
    sending.add_param_argument(parser)
    add = parser.add_argument
    add("--instructions", metavar="TEXT", help="the system prompt")
    add("--voice", metavar="NAME", help="one of the pipeline's voices")
    text = "mute the microphone while the answer plays, for use without headphones"
    add("--half-duplex", action="store_true", help=text)
    add("--input-device", metavar="DEVICE", help="the microphone's number, or part of its name")
    add("--output-device", metavar="DEVICE", help="the speaker's number, or part of its name")


def run(args: argparse.Namespace) -> int:
    # Everything that can be wrong here is found before a model loads.
    mesh, params = sending.open_mesh(args), sending.read_params(args.param)
    devices = sound_devices.opened(args.input_device, args.output_device)
    with (
        devices as (microphone, speaker),
        mesh as client,
        client.call(
            model=sending.describe_chosen(client, args).name,
            instructions=args.instructions,
            voice=args.voice,
            params=params,
            transcription=True,
        ) as call,
    ):
        talk = _Talk(call, microphone, speaker, args.half_duplex)
        with contextlib.suppress(KeyboardInterrupt):
            talk.run()
    return 0


class _Talk:
    def __init__(
        self, call: Call, microphone: Microphone, speaker: Speaker, half_duplex: bool
    ) -> None:
        self._call, self._microphone, self._speaker = call, microphone, speaker
        self._half_duplex = half_duplex
        self._screen = _Screen()
        self._lost: DeviceLost | None = None

    def run(self) -> None:
        self._speaker.stream.start()
        self._microphone.stream.start()
        threading.Thread(target=self._send, daemon=True).start()
        try:
            self._screen.note("Speak when you like. Ctrl-C hangs up.")
            if not self._half_duplex:
                self._screen.note(_ECHO)
            self._listen()
        finally:
            self._speaker.stop()
            self._screen.end_line()
        if self._lost:
            raise MeshError(StatusCode.UNAVAILABLE, str(self._lost))

    def _send(self) -> None:
        try:
            while True:
                audio = self._microphone.read()
                if not self._speaker.stream.active:
                    raise DeviceLost("the speaker has stopped")
                if self._half_duplex and self._speaker.is_audible:
                    audio = replace(audio, pcm=bytes(len(audio.pcm)))
                self._call.send(audio)
        except DeviceLost as error:
            self._lost = error
            self._call.hang_up()
        except MeshError:
            pass  # The call is over, and its reader learns why.

    def _listen(self) -> None:
        screen, speaker = self._screen, self._speaker
        for event in self._call:
            if event.audio:
                speaker.play(event.item_id, event.audio)
            elif event.kind == "text":
                screen.write("assistant", event.text)
            elif event.kind == "transcript" and event.text.strip():
                screen.write("you", event.text)
                screen.end_line()
            elif event.kind == "answer_ended":
                speaker.end_answer()
                screen.end_line()
                if event.status == "incomplete":
                    screen.note("(the answer or its speech was cut short at a limit)")
            elif event.kind == "speech_started":
                for item_id, ms in speaker.stop().items():
                    self._call.truncate(item_id, ms)
                    screen.note(f"(interrupted after {ms / 1000:.1f} s)")
            elif event.kind == "problem" and event.error and event.error.param == "turn_detection":
                raise event.error  # Nothing that is said would be answered.
            if event.error:
                screen.note(f"error: {event.error}")


class _Screen:
    """The two sides' words go to standard output, a line for each, and notes to standard error."""

    def __init__(self) -> None:
        self._speaking = ""

    def write(self, who: str, text: str) -> None:
        if who != self._speaking:
            self.end_line()
            self._speaking, text = who, f"{who}: {text.lstrip()}"
        print(_CONTROL.sub(" ", text), end="", flush=True)

    def end_line(self) -> None:
        if self._speaking:
            self._speaking = ""
            print(flush=True)

    def note(self, text: str) -> None:
        self.end_line()
        print(one_line(_CONTROL.sub(" ", text)), file=sys.stderr, flush=True)
