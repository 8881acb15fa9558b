"""/v1/realtime: OpenAI's Realtime protocol, as a door to a live session."""
