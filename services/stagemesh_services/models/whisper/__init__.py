"""Speech to text with a Whisper checkpoint."""

from stagemesh_services.models.whisper.phrases import may_hold_speech
from stagemesh_services.models.whisper.stage import Whisper

__all__ = ["Whisper", "may_hold_speech"]
