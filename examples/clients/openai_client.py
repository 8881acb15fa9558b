"""OpenAI's own client: an answer as a pydantic object, and exactly one call of a tool."""

from openai import OpenAI
from pydantic import BaseModel


class Person(BaseModel):
    name: str
    age: int


client = OpenAI()

completion = client.chat.completions.parse(
    model="gpt-4.1",
    messages=[{"role": "user", "content": "Ada is 36 years old. Describe her in JSON."}],
    response_format=Person,
)
print("parsed:", repr(completion.choices[0].message.parsed))

get_weather = {
    "type": "function",
    "name": "get_weather",
    "description": "Get the weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
response = client.responses.create(
    model="gpt-4.1",
    input="What is the weather in Paris?",
    tools=[get_weather],
    tool_choice="required",
    parallel_tool_calls=False,
)
for call in response.output:
    print(f"{call.type}:", call.name, call.arguments)
