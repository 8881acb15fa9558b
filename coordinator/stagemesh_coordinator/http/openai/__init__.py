"""The routes of the OpenAI API."""

from stagemesh_coordinator.http.openai import chat, images, models, speech, transcriptions

ROUTES = [route for each in (chat, images, models, speech, transcriptions) for route in each.ROUTES]
