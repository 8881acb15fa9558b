import asyncio
import subprocess
import sys
import traceback
from typing import ClassVar

import numpy as np
import pytest
from grpc import StatusCode

import stagemesh
from meshes import failure, write_pipeline
from stagemesh import Audio, Chunk, MeshError, Param
from stagemesh_services.kit import run_stage


async def repeat(request):
    async for chunk in request.inputs:
        if chunk.text == "raise":
            raise KeyError("the stage's own")
        if chunk.text == "exit":
            sys.exit(3)
        if chunk.text == "refuse":
            raise stagemesh.invalid("not that")
        if chunk.text == "unsendable":
            yield Chunk(data={"set": {1}})
        yield Chunk(text=chunk.text * request.params["times"], data={"for": [*request.outputs]})


repeat.params = {"times": Param(int, 1, minimum=1)}


class Model:
    args: ClassVar = {"size": Param(int, 2)}
    events: ClassVar = []

    def __init__(self, model, device, args):
        self.events[:] = [(model, device, args)]
        self.loops = set()

    async def warmup(self):
        self.events.append("warmup")

    def close(self):
        self.events.append("close")

    async def __call__(self, request):
        self.loops.add(asyncio.get_running_loop())
        async for chunk in request.inputs:
            yield Chunk(embeds=chunk.embeds * 2)


@pytest.mark.parametrize("inputs", ["a", Chunk(text="a"), ["a"], iter([Chunk(text="a")])])
def test_it_takes_the_input_that_a_client_takes(inputs):
    [chunk] = run_stage(repeat, inputs, params={"times": 2}, outputs=["audio"])
    assert (chunk.text, chunk.data, chunk.source) == ("aa", {"for": ["audio"]}, "repeat")


def test_it_works_inside_an_event_loop():
    async def test():
        return run_stage(repeat, "a")

    assert [chunk.text for chunk in asyncio.run(test())] == ["a"]


def test_chunks_and_errors_equal_those_of_a_mesh(tmp_path):
    (tmp_path / "mine.py").symlink_to(__file__)
    path = write_pipeline(tmp_path, {"repeat": {"uses": "mine:repeat", "output": "text"}})
    turns = [Chunk(text="a", segment_end=True), Chunk(text="b")]
    with stagemesh.launch(path) as client:
        assert run_stage(repeat, turns, outputs=["text"]) == list(client.generate(turns))
        cases = [(text, {}) for text in ("raise", "exit", "refuse", "unsendable")]
        for text, params in [*cases, ("a", {"times": "2"}), ("a", {"time": 2})]:
            with pytest.raises(MeshError) as caught:
                run_stage(repeat, text, params=params)
            theirs = failure(client.generate(text, params={"repeat": params}))
            assert str(caught.value) == str(theirs)


def test_an_error_leads_to_the_line_of_the_stage():
    with pytest.raises(MeshError) as caught:
        run_stage(repeat, "raise")
    assert traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].name == "repeat"


@pytest.mark.parametrize("inputs", [b"file", {"text": "a"}, [3], Chunk(audio=Audio(pcm=b"\0\0"))])
def test_bad_input_is_refused(inputs):
    with pytest.raises(MeshError) as caught:
        run_stage(repeat, inputs)
    assert caught.value.code is StatusCode.INVALID_ARGUMENT


def test_a_class_is_made_warmed_up_and_closed(tmp_path):
    [chunk] = run_stage(Model, Chunk(embeds=np.ones((1, 2))), model=tmp_path)
    assert chunk.embeds.tolist() == [[2, 2]]
    assert Model.events == [(str(tmp_path), "cpu", {"size": 2}), "warmup", "close"]
    with pytest.raises(MeshError, match="INTERNAL in stage 'Model': TypeError"):
        run_stage(Model, "no tensor", args={"size": 3})
    assert Model.events == [(None, "cpu", {"size": 3}), "warmup", "close"]
    with pytest.raises(MeshError, match="failed to load: unknown argument 'sise'; did you mean"):
        run_stage(Model, "a", args={"sise": 3})


def test_an_instance_is_left_open_and_keeps_its_event_loop():
    model = Model(None, "cpu", {})
    for _ in range(2):
        run_stage(model, Chunk(embeds=np.ones((1, 2))))
    assert len(model.loops) == 1 and Model.events == [(None, "cpu", {})]
    with pytest.raises(TypeError, match="nothing would read"):
        run_stage(model, "a", args={"size": 3})


def test_it_needs_no_torch():
    code = (
        "import sys; from stagemesh_services.kit import run_stage\n"
        "async def echo(request):\n"
        "    async for chunk in request.inputs: yield chunk\n"
        "print(run_stage(echo, 'a')[0].text, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "a False\n"


def test_a_stage_can_choose_among_its_targets():
    async def choosy(request):
        yield Chunk(text="+".join(sorted(request.targets)), to=["next"])

    assert [c.text for c in run_stage(choosy, "a", targets=["next", "client"])] == ["client+next"]
    assert run_stage(choosy, "a", targets=["client", "next"]) == []
