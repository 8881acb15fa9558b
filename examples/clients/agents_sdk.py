"""OpenAI's Agents SDK with a tool, on the Responses API: once whole, and once streamed."""

import asyncio

from agents import Agent, Runner, function_tool, set_tracing_disabled

set_tracing_disabled(True)  # Traces go to OpenAI, whatever the base URL.


@function_tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    print("tool:", city)
    return "Foggy, 17 degrees."


agent = Agent(name="Assistant", instructions="Answer in one short sentence.", tools=[get_weather])
# For the first call only. A larger model decides for itself.
agent.model_settings.tool_choice = "get_weather"


async def main():
    result = await Runner.run(agent, "What is the weather in Paris?")
    print("assistant:", result.final_output)

    result = Runner.run_streamed(agent, "What is the weather in London?")
    deltas = [
        event.data.delta
        async for event in result.stream_events()
        if event.type == "raw_response_event" and event.data.type == "response.output_text.delta"
    ]
    print("streamed:", "".join(deltas))
    print("assistant:", result.final_output)


asyncio.run(main())
