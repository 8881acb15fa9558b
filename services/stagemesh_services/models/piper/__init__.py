"""Text to speech with Piper's voices. The piper-tts package is GPL-3.0."""

import os

# onnxruntime reports to its makers unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from stagemesh_services.models.piper.stage import Piper
from stagemesh_services.models.piper.voice import DEFAULT_VOICE, voice_files

__all__ = ["DEFAULT_VOICE", "Piper", "voice_files"]
