"""Asks a pipeline to chat, transcribe or speak, for the HTTP routes and for live sessions."""
