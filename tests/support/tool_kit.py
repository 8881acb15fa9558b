"""Chat templates in the style of each family, and a way to put words in a model's mouth."""

import tiny
from stagemesh_services.engines.interface import Token

_LISTED = "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
_OPEN = "{% if add_generation_prompt %}<start>assistant\n"


def _template(call, end=""):
    return (
        _LISTED + "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}"
        "{% for each in m.tool_calls or [] %}{% set f = each.function %}" + call + "{% endfor %}"
        "<end>{% endfor %}" + _OPEN + end + "{% endif %}"
    )


_JSON_CALL = '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n'
HERMES = _template(_JSON_CALL + "</tool_call>")
# The model opens the reasoning, unless the template has closed it.
QWEN3 = _template(
    _JSON_CALL + "</tool_call>", "{% if enable_thinking is false %}<think></think>{% endif %}"
)
# The template always opens the reasoning, and has no tools.
R1 = tiny.CHAT_TEMPLATE + "<think>{{ '\\n' }}"
LLAMA = _template(
    "{% if loop.index > 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
)
SPARK = _template(
    "<tool_call>{{ f.name }}{% for k, v in f.arguments.items() %}"
    "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>"
)
QWEN_XML = _template(
    "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
_TURNS = (
    "{% for m in turns %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
    "<start>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
)
# No system role, and strict turns.
GEMMA = "{% set turns = messages %}" + _TURNS + _OPEN + "{% endif %}"
# The same, but a first system message is written only before a last one from the user.
MISTRAL = (
    "{% set has = messages[0].role == 'system' %}"
    "{% set turns = messages[1:] if has else messages %}"
    + _TURNS
    + "{% if has and messages[-1].role == 'user' %}[{{ messages[0].content }}]{% endif %}"
)

CALL_TAGS = ["<tool_call>", "</tool_call>"]
THINK_TAGS = ["<think>", "</think>"]
ARG_TAGS = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]


def tool(name, properties, **more):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": schema | more}}


def tokenizer(template, tags=(), special=False):
    made = tiny.byte_tokenizer(template)
    made.add_tokens(list(tags), special_tokens=special)
    return made


def checkpoint(folder, template, tags=(), special=False):
    made = tokenizer(template, tags, special)
    tiny.causal_model(vocab_size=len(made), max_position_embeddings=4096).save_pretrained(folder)
    made.save_pretrained(folder)
    return str(folder)


class Script:
    """Stands in for the engine of a stage, since random weights say nothing. It keeps prompts."""

    def __init__(self, stage, monkeypatch, *answers):
        self.answers, self.prompts, self._tokenizer = list(answers), [], stage._chat._tokenizer
        self._end = min(stage._chat.model.stop_ids)
        monkeypatch.setattr(stage._chat.model._engine, "session", lambda *_, **__: self)

    async def generate(self, prompt, sampling, *_, **__):
        self.prompts.append(prompt)
        ids = [*self._tokenizer.encode(self.answers.pop(0), add_special_tokens=False), self._end]
        for count, token in enumerate(ids[: sampling.max_tokens], 1):
            is_last = count == sampling.max_tokens
            yield Token(token, "stop" if count == len(ids) else "length" if is_last else "")

    def close(self, *_):
        pass


def reasoning_of(chunks):
    return "".join(chunk.data.get("reasoning", "") for chunk in chunks)


def calls_of(chunks):
    made = (call for chunk in chunks for call in chunk.data.get("tool_calls", ()))
    return [(call["name"], call["arguments"]) for call in made]
