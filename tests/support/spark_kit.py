"""A tiny Spark-X2.5 checkpoint in the released layout, and its arithmetic again in float64.

Neither uses the product's model code.
"""

import json
import math

import numpy as np
from safetensors.numpy import save_file

import tiny

WINDOW, WIDTH, HEADS, KV_HEADS, HEAD, INNER = 8, 48, 4, 2, 32, 80
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
VOCAB_SIZE = tiny.VOCAB_SIZE + len(TAGS)
CONFIG = {
    "architectures": ["Spark2_5ForCausalLM"],
    "model_type": "spark2_5",
    "auto_map": {
        "AutoConfig": "configuration_spark.Spark2_5Config",
        "AutoModelForCausalLM": "modeling_spark.Spark2_5ForCausalLM",
    },
    "vocab_size": VOCAB_SIZE,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 4,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 10000, "partial_rotary_factor": 1.0},
        "full_attention": {"rope_theta": 5000000, "partial_rotary_factor": 0.25},
    },
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "hidden_act": "gelu",
    "headwise_attn_output_gate": True,
    "gate_attn_act_mode": "sigmoid",
    "attention_bias": False,
    "mlp_bias": False,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": tiny.EOS,
    "pad_token_id": 0,
}
# It asks of its input what the released one does: `tool.function`, and arguments as a map.
CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
    "{% for m in messages %}<start>{{ m.role }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}"
    "</tool_call>{% endfor %}<end>{% endfor %}"
    "<start>assistant:{{ '<think>' if enable_thinking else '</think>' }}"
)


def weights(tied=True):
    random = np.random.default_rng(0)

    def matrix(rows, columns):
        return random.normal(0, 1.5 / math.sqrt(columns), (rows, columns))

    made = {"model.embedding.weight": matrix(VOCAB_SIZE, WIDTH)}
    made["model.norm.weight"] = random.uniform(0.5, 1.5, WIDTH)
    for layer in range(4):
        for name, value in {
            "input_layernorm": random.uniform(0.5, 1.5, WIDTH),
            "post_attention_layernorm": random.uniform(0.5, 1.5, WIDTH),
            "self_attn.q_k_v_proj": matrix((HEADS + 2 * KV_HEADS) * HEAD, WIDTH),
            "self_attn.g_proj": matrix(HEADS, WIDTH),
            "self_attn.out_proj": matrix(WIDTH, HEADS * HEAD),
            "mlp.gate_proj": matrix(INNER, WIDTH),
            "mlp.up_proj": matrix(INNER, WIDTH),
            "mlp.down_proj": matrix(WIDTH, INNER),
        }.items():
            made[f"model.layers.{layer}.{name}.weight"] = value
    if not tied:
        made["lm_head.weight"] = matrix(VOCAB_SIZE, WIDTH)
    return {name: value.astype(np.float32) for name, value in made.items()}


def tokenizer():
    made = tiny.byte_tokenizer(CHAT_TEMPLATE)
    made.add_tokens(TAGS, special_tokens=True)
    return made


def checkpoint(folder, **overrides):
    config = CONFIG | overrides
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("configuration_spark.py", "modeling_spark.py"):
        (folder / name).write_text("raise SystemExit('code from the checkpoint ran')")
    tensors = weights(config["tie_word_embeddings"])
    shards = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shards.values()):
        part = {name: tensors[name] for name in tensors if shards[name] == shard}
        save_file(part, folder / shard, {"format": "pt"})
    index = {"metadata": {}, "weight_map": shards}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    tokenizer().save_pretrained(folder)
    return str(folder)


class Float64:
    """One token and one head at a time, with rotations as complex numbers."""

    def __init__(self, tied=True, window=WINDOW):
        self._weights = {name: value.astype(np.float64) for name, value in weights(tied).items()}
        self._window = window
        self._seen = [[] for _ in range(4)]

    def logits_after(self, token):
        embedding = self._weights["model.embedding.weight"]
        x = embedding[token]
        for layer in range(4):
            prefix = f"model.layers.{layer}."
            w = {name.removeprefix(prefix)[:-7]: value for name, value in self._weights.items()}
            x = x + self._attention(layer, w, _norm(x) * w["input_layernorm"])
            h = _norm(x) * w["post_attention_layernorm"]
            gelu = [g * (1 + math.erf(g / math.sqrt(2))) / 2 for g in w["mlp.gate_proj"] @ h]
            x = x + w["mlp.down_proj"] @ (gelu * (w["mlp.up_proj"] @ h))
        head = self._weights.get("lm_head.weight", embedding)
        return head @ (_norm(x) * self._weights["model.norm.weight"])

    def _attention(self, layer, w, h):
        seen, is_full = self._seen[layer], layer == 3
        theta, pairs = (5e6, HEAD // 8) if is_full else (1e4, HEAD // 2)
        rows = (w["self_attn.q_k_v_proj"] @ h).reshape(-1, HEAD)
        for row in rows[: HEADS + KV_HEADS]:
            turn = np.exp(1j * len(seen) * theta ** (-np.arange(pairs) / pairs))
            turned = (row[:pairs] + 1j * row[pairs : 2 * pairs]) * turn
            row[: 2 * pairs] = [*turned.real, *turned.imag]
        seen.append(rows)
        visible = np.array(seen if is_full else seen[-self._window :])
        outputs = []
        for head in range(HEADS):
            key = HEADS + head // (HEADS // KV_HEADS)
            shares = np.exp(visible[:, key] @ rows[head] / math.sqrt(HEAD))
            gate = 1 / (1 + math.exp(-w["self_attn.g_proj"][head] @ h))
            outputs.append(gate * shares @ visible[:, key + KV_HEADS] / shares.sum())
        return w["self_attn.out_proj"] @ np.concatenate(outputs)


def _norm(x):
    return x / math.sqrt(x @ x / len(x) + 1e-6)


def greedy(prompt, count, **options):
    model, ids = Float64(**options), []
    logits = [model.logits_after(token) for token in prompt][-1]
    while len(ids) < count:
        ids.append(int(logits.argmax()))
        logits = model.logits_after(ids[-1])
    return ids
