"""LiveKit's Realtime model greets, is interrupted by a question, calls a tool and answers aloud.

python livekit_realtime.py weather.wav answer.wav

The two files stand in for a room's microphone and speaker.
"""

import asyncio
import sys
import wave

import aiohttp
from livekit.agents import Agent, AgentSession, function_tool
from livekit.plugins import openai
from livekit_files import Microphone, Speaker

INSTRUCTIONS = "You are a voice assistant. Answer in one short sentence."
GREETING = "Greet the user, and say what you can do."
FORCED = {"type": "function", "function": {"name": "get_weather"}}


@function_tool
async def get_weather(city: str) -> str:
    """Get the weather in a city."""
    print("tool:", city)
    return "Foggy, 17 degrees."


async def talk(http, question, answer):
    session = AgentSession(
        llm=openai.realtime.RealtimeModel(http_session=http),
        # The server finds turns. LiveKit's own detectors may call its cloud.
        turn_handling={"turn_detection": "realtime_llm", "interruption": {"mode": "vad"}},
        vad=None,
        aec_warmup_duration=0,  # Or LiveKit mutes the microphone for the greeting's first 3 s.
    )
    session.output.audio = speaker = Speaker(answer, real_time=True)
    answered = asyncio.Event()

    @session.on("user_input_transcribed")
    def on_heard(event):
        if event.is_final and event.transcript:
            print("user:", event.transcript)

    @session.on("conversation_item_added")
    def on_said(event):
        if event.item.type != "message" or event.item.role != "assistant":
            return
        if event.item.interrupted:
            print("interrupted:", event.item.text_content)
            speaker.real_time = False  # Nobody waits to hear the rest.
        else:
            print("assistant:", event.item.text_content)
            answered.set()

    @session.on("error")
    def on_error(event):
        sys.exit(str(event.error))

    agent = Agent(instructions=INSTRUCTIONS, tools=[get_weather])
    await session.start(agent, record=False)
    session.generate_reply(user_input=GREETING)
    await speaker.has_played.wait()

    # A larger model decides for itself.
    agent.realtime_llm_session.update_options(tool_choice=FORCED)
    session.input.audio = Microphone(question)
    await answered.wait()
    await session.aclose()


async def main(question, answer):
    async with aiohttp.ClientSession() as http:  # In a LiveKit worker, the job has one.
        await talk(http, question, answer)


with wave.open(sys.argv[1]) as question, wave.open(sys.argv[2], "wb") as answer:
    asyncio.run(main(question, answer))
