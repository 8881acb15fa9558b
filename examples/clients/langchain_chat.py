"""LangChain with a tool, and with structured output."""

from langchain_core.messages import HumanMessage, SystemMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel


@tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    print("tool:", city)
    return "Foggy, 17 degrees."


class Person(BaseModel):
    name: str
    age: int


llm = ChatOpenAI()

messages = [
    SystemMessage("Answer in one short sentence."),
    HumanMessage("What is the weather in Paris?"),
]
# A larger model needs no tool_choice.
reply = llm.bind_tools([get_weather], tool_choice="get_weather").invoke(messages)
messages += [reply, *map(get_weather.invoke, reply.tool_calls)]
print("assistant:", llm.bind_tools([get_weather]).invoke(messages).text)

person = llm.with_structured_output(Person).invoke("Ada is 36 years old. Describe her in JSON.")
print("parsed:", repr(person))
