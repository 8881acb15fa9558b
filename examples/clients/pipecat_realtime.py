"""Pipecat's Realtime service greets, is interrupted by a question, calls a tool and answers aloud.

python pipecat_realtime.py weather.wav answer.wav

The two files stand in for a transport's microphone and speaker.
"""

import asyncio
import os
import sys
import wave

from pipecat.frames.frames import LLMRunFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.services.llm_service import FunctionCallParams
from pipecat.services.openai.realtime.events import SessionProperties, SessionUpdateEvent
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.workers.runner import WorkerRunner
from pipecat_files import Speaker, microphone

INSTRUCTIONS = "You are a voice assistant. Answer in one short sentence."
GREETING = "Greet the user, and say what you can do."


async def choose_tools(llm, choice):
    await llm.send_client_event(SessionUpdateEvent(session=SessionProperties(tool_choice=choice)))


async def get_weather(params: FunctionCallParams, city: str):
    """Get the weather in a city.

    Args:
        city: The city's name.
    """
    print("tool:", city)
    await choose_tools(params.llm, "auto")
    await params.result_callback("Foggy, 17 degrees.")


async def main(question, answer):
    llm = OpenAIRealtimeLLMService(
        base_url=os.environ["OPENAI_BASE_URL"].replace("http", "ws", 1) + "/realtime",
        api_key=os.environ["OPENAI_API_KEY"],
        settings=OpenAIRealtimeLLMService.Settings(system_instruction=INSTRUCTIONS),
    )
    context = LLMContext([{"role": "user", "content": GREETING}], tools=[get_weather])
    user, assistant = LLMContextAggregatorPair(context)
    speaker = Speaker(answer, real_time=True)
    worker = PipelineWorker(Pipeline([user, llm, speaker, assistant]))
    answered = asyncio.Event()

    @user.event_handler("on_user_turn_message_added")
    async def on_heard(_, message):
        print("user:", message.content)

    @assistant.event_handler("on_assistant_turn_stopped")
    async def on_said(_, message):
        # Not `message.interrupted`: when the speaker has nothing left to play, the end of the
        # cancelled greeting can reach this handler before Pipecat's own interruption does.
        if speaker.real_time:
            print("greeting:", message.content)
            speaker.real_time = False  # Nobody waits to hear the rest.
        elif message.content:
            print("assistant:", message.content)
            answered.set()

    @worker.event_handler("on_pipeline_error")
    async def on_error(_, frame):
        await worker.cancel(reason=frame.error)

    async def talk():
        await worker.queue_frame(LLMRunFrame())
        await speaker.has_played.wait()
        await choose_tools(llm, "required")  # A larger model decides for itself.
        listening = asyncio.create_task(microphone(worker, question))
        await answered.wait()
        listening.cancel()
        await worker.stop_when_done()

    runner = WorkerRunner()
    await runner.add_workers(worker)
    talking = asyncio.create_task(talk())
    await runner.run()
    if not talking.done():
        sys.exit("The pipeline stopped before it answered.")


with wave.open(sys.argv[1]) as question, wave.open(sys.argv[2], "wb") as answer:
    asyncio.run(main(question, answer))
