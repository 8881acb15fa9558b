"""A LiveKit agent session that greets, hears a question, calls a tool and answers aloud.

python livekit_voice.py weather.wav answer.wav

The two files stand in for a room's microphone and speaker.
"""

import asyncio
import sys
import wave

from livekit.agents import Agent, AgentSession, APIConnectOptions, function_tool
from livekit.agents.voice.agent_session import SessionConnectOptions
from livekit.plugins import openai
from livekit_files import Microphone, Speaker

INSTRUCTIONS = "You are a voice assistant. Answer in one short sentence."
FORCED = {"type": "function", "function": {"name": "get_weather"}}


@function_tool
async def get_weather(city: str) -> str:
    """Get the weather in a city."""
    print("tool:", city)
    return "Foggy, 17 degrees."


async def main(question, answer):
    session = AgentSession(
        stt=openai.STT(),
        llm=openai.LLM(tool_choice=FORCED),  # A larger model decides for itself.
        tts=openai.TTS(),
        # LiveKit's own detectors of turns and interruptions may call its cloud.
        turn_handling={"turn_detection": "vad", "interruption": {"mode": "vad"}},
        # A busy CPU can miss the default of 10 s.
        conn_options=SessionConnectOptions(llm_conn_options=APIConnectOptions(timeout=60)),
    )
    session.output.audio = Speaker(answer)
    said = asyncio.Queue()

    @session.on("user_input_transcribed")
    def on_heard(event):
        print("user:", event.transcript)

    @session.on("conversation_item_added")
    def on_said(event):
        if event.item.type == "message" and event.item.role == "assistant":
            said.put_nowait(event.item.text_content)

    @session.on("error")
    def on_error(event):
        sys.exit(str(event.error))

    await session.start(Agent(instructions=INSTRUCTIONS, tools=[get_weather]), record=False)
    await session.generate_reply(instructions="Greet the user.", tool_choice="auto")
    print("assistant:", await said.get())

    session.input.audio = Microphone(question)
    print("assistant:", await said.get())
    await session.aclose()


with wave.open(sys.argv[1]) as question, wave.open(sys.argv[2], "wb") as answer:
    asyncio.run(main(question, answer))
