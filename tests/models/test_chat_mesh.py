import pytest
from grpc import StatusCode

import stagemesh
import tiny
from stagemesh import Chunk, MeshError


def test_the_built_in_pipeline_holds_a_conversation(tmp_path):
    checkpoint = tiny.causal_checkpoint(tmp_path)
    overrides = [f"stages.chat.model={checkpoint}", "stages.chat.args.dtype=float32"]
    model = tiny.causal_model()
    first = tiny.greedy(model, [5, 6], 8)
    second = tiny.greedy(model, [5, 6, *first, 7], 8)
    turns = [Chunk(token_ids=[5, 6], segment_end=True), Chunk(token_ids=[7])]

    with stagemesh.launch("chat", overrides=overrides) as client:
        with pytest.raises(MeshError, match="the context holds 512") as caught:
            list(client.generate("x" * 600))
        chunks = list(client.generate(turns, params={"chat": {"max_tokens": 8}}))

    assert (caught.value.code, caught.value.stage) == (StatusCode.INVALID_ARGUMENT, "chat")
    expected = [(0, [token]) for token in first] + [(1, [token]) for token in second]
    assert [(chunk.turn, chunk.token_ids) for chunk in chunks] == expected
