"""The routes of the OpenAI API."""

from stagemesh_coordinator.http.openai import (
    chat,
    completions,
    embeddings,
    images,
    models,
    speech,
    transcriptions,
    voices,
)
from stagemesh_coordinator.http.openai.responses import routes as responses

_MODULES = (
    models,
    chat,
    responses,
    completions,
    embeddings,
    transcriptions,
    speech,
    voices,
    images,
)
ROUTES = [route for module in _MODULES for route in module.ROUTES]
