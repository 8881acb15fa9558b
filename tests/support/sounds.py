"""Sounds that are not speech, and files as recorders write them."""

import io

import av
import numpy as np

RATE = 16000


def _time(seconds):
    return np.arange(int(seconds * RATE)) / RATE


def _note(pitch, seconds, decay, harmonics):
    time, hertz = _time(seconds), 440 * 2 ** ((pitch - 69) / 12)
    wave = sum(np.sin(2 * np.pi * hertz * n * time) / n for n in range(1, harmonics + 1))
    return wave * np.exp(-decay * time) * np.minimum(1, 100 * np.minimum(time, seconds - time))


def _repeated(make, seconds, level=0.3):
    parts = []
    while sum(map(len, parts)) < seconds * RATE:
        parts.append(make())
    sound = np.concatenate(parts)[: int(seconds * RATE)]
    return (level * sound / np.abs(sound).max()).astype(np.float32)


def not_speech(kind, seconds, seed=0):
    chance = np.random.default_rng(seed)
    scale = [57, 60, 62, 64, 67, 69, 72]

    def noise(length, decay):
        return chance.normal(size=len(_time(length))) * np.exp(-decay * _time(length))

    def tones(length, pause, *pitches):
        return np.pad(sum(np.sin(2 * np.pi * p * _time(length)) for p in pitches), (0, pause))

    def chord(length):
        root = chance.choice(scale) - 12
        return sum(_note(root + step, length, 1.5, 4) for step in (0, 4, 7))

    def melody(length=0.25):
        return _note(chance.choice(scale), length, 5, 1 + seed % 6)

    makers = {
        "melody": lambda: melody(chance.choice([0.25, 0.5])),
        "chords": lambda: chord(1),
        "band": lambda: chord(0.5) + np.concatenate([melody(), melody()]) + noise(0.5, 30),
        "drums": lambda: np.concatenate([_note(36, 0.25, 15, 2), noise(0.25, 25)]),
        "keys": lambda: noise(chance.uniform(0.08, 0.4), 150),
        "waves": lambda: noise(3, 0).cumsum() % 5 * np.sin(np.pi * _time(3) / 3),
        "ringing": lambda: tones(1, RATE, 440, 480),
        "dialling": lambda: tones(
            0.15, 1600, chance.choice([697, 852]), chance.choice([1209, 1477])
        ),
        "siren": lambda: (
            np.sin(1600 * np.pi * _time(2) + 300 * np.sin(np.pi * _time(2)) ** 2)
            * (1.5 + np.sin(np.pi * _time(2)))
        ),
    }
    return _repeated(makers[kind], seconds)


def silence(seconds):
    return np.zeros(int(seconds * RATE), np.float32)


class _Pipe:
    """A writer cannot go back in it to fill in lengths."""

    def __init__(self):
        self.data = bytearray()

    def write(self, data):
        self.data += data
        return len(data)

    def getvalue(self):
        return bytes(self.data)


def recorded(tracks, format, codec, rate=48000, *, live=False, video=None, languages=(), **options):
    """A file with a track for each array of samples at RATE: [frames] or [frames, channels]."""
    file = _Pipe() if live else io.BytesIO()
    with av.open(file, "w", format, options) as container:
        pictures = container.add_stream(video, 5, width=64, height=48) if video else None
        frames = []
        for samples in tracks if isinstance(tracks, list) else [tracks]:
            planes = np.ascontiguousarray(np.atleast_2d(samples.T), np.float32)
            layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[len(planes)]
            stream = container.add_stream(codec, rate, layout=layout)
            stream.bit_rate = min(64000, 4 * rate) * len(planes)
            if languages:
                stream.metadata["language"] = languages[stream.index]
            for at in range(0, planes.shape[1], 3200):
                frame = av.AudioFrame.from_ndarray(planes[:, at : at + 3200].copy(), "fltp", layout)
                frame.sample_rate, frame.pts = RATE, at
                frames.append((at, stream, frame))
        for at in sorted({at for at, *_ in frames}) if pictures else ():
            black = av.VideoFrame.from_ndarray(np.zeros((48, 64, 3), np.uint8), "rgb24")
            frames.append((at, pictures, black))
        for _, stream, frame in sorted(frames, key=lambda each: each[0]):
            container.mux(stream.encode(frame))
        for stream in container.streams:
            container.mux(stream.encode(None))
    return file.getvalue()
