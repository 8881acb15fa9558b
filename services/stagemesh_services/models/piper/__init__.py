"""Text to speech with Piper's voices. The piper-tts package is GPL-3.0."""

from stagemesh_services.models.piper.stage import Piper
from stagemesh_services.models.piper.voice import DEFAULT_VOICE, voice_files

__all__ = ["DEFAULT_VOICE", "Piper", "voice_files"]
