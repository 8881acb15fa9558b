"""/v1/responses: the same exchange as a chat completion, in items and events."""
