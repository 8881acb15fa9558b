"""A Pipecat pipeline that greets, hears a question, calls a tool and answers aloud.

python pipecat_voice.py weather.wav answer.wav

The two files stand in for a transport's microphone and speaker.
"""

import asyncio
import sys
import wave

from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.frames.frames import LLMRunFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
)
from pipecat.services.llm_service import FunctionCallParams
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.openai.stt import OpenAISTTService
from pipecat.services.openai.tts import OpenAITTSService
from pipecat.workers.runner import WorkerRunner
from pipecat_files import Speaker, microphone

INSTRUCTIONS = "You are a voice assistant. Answer in one short sentence."
FORCED = {"type": "function", "function": {"name": "get_weather"}}


async def get_weather(params: FunctionCallParams, city: str):
    """Get the weather in a city.

    Args:
        city: The city's name.
    """
    print("tool:", city)
    params.context.set_tool_choice("auto")
    await params.result_callback("Foggy, 17 degrees.")


async def main(question, answer):
    stt = OpenAISTTService()
    llm = OpenAILLMService(settings=OpenAILLMService.Settings(system_instruction=INSTRUCTIONS))
    tts = OpenAITTSService(stop_frame_timeout_s=60)  # A busy CPU can miss the default of 3 s.

    context = LLMContext(tools=[get_weather])
    user, assistant = LLMContextAggregatorPair(
        context, user_params=LLMUserAggregatorParams(vad_analyzer=SileroVADAnalyzer())
    )
    worker = PipelineWorker(Pipeline([stt, user, llm, tts, Speaker(answer), assistant]))
    said = asyncio.Queue()

    @user.event_handler("on_user_turn_message_added")
    async def on_heard(_, message):
        print("user:", message.content)

    @assistant.event_handler("on_assistant_turn_stopped")
    async def on_said(_, message):
        if message.content:
            said.put_nowait(message.content)

    @worker.event_handler("on_pipeline_error")
    async def on_error(_, frame):
        await worker.cancel(reason=frame.error)

    async def talk():
        context.add_message({"role": "developer", "content": "Greet the user."})
        await worker.queue_frame(LLMRunFrame())
        print("assistant:", await said.get())

        context.set_tool_choice(FORCED)  # A larger model decides for itself.
        listening = asyncio.create_task(microphone(worker, question))
        print("assistant:", await said.get())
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
