"""Finds the turns in an open microphone, with Silero VAD and Smart Turn. It needs no torch."""
