"""Live sessions: an open microphone, and a conversation whose turns the server finds."""
