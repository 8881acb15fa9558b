import json

import numpy as np
import PIL.Image
import pytest
import torch

import spark_kit
import tiny
import vision_kit
from meshes import cli, write_pipeline
from paths import SUPPORT
from stagemesh import Audio, Chunk
from stagemesh_services.media.images import encode_png
from stagemesh_services.verify import Tolerance
from stagemesh_services.verify.compare import compare, fields


def pipeline(folder, stages, edges=()):
    (folder / "verify_stages.py").symlink_to(SUPPORT / "verify_stages.py")
    stages = {name: {"uses": f"verify_stages:{name}", "output": "data"} for name in stages}
    return write_pipeline(folder, stages, edges)


def verify(*args, status=0):
    done = cli("verify", "--json", *args)
    assert done.returncode == status and done.stdout, done.stdout + done.stderr
    return json.loads(done.stdout)


def results(stage):
    return {name: row["result"] for name, row in stage["fields"].items()}


def test_a_graph_with_no_reference_is_compared_with_its_own_stages(tmp_path):
    send = {"uses": "verify_stages:upper", "args": {"suffix": "!"}}
    edges = [
        {"from": "measure", "to": "upper", "receive": send},
        {"from": "measure", "to": "join", "send": send, "only": ["text"]},
        {"from": "upper", "to": "join", "stream": False},
    ]
    path = pipeline(tmp_path, ["measure", "upper", "join", "dice"], edges)
    report = verify(path, "--text", "hi", "--param", "upper.suffix=?")
    stages = report["stages"]
    assert report["result"] == "match"
    assert not any(stage["independent"] for stage in stages.values())
    assert results(stages["measure"]) == dict.fromkeys(["text", "embeds", "audio"], "match")
    assert stages["join"]["fields"]["text"]["detail"] == "'measure:HI! upper:HI!? '"
    assert results(stages["dice"]) == {"text": "match", "data.roll": "skipped"}


def test_a_stage_that_differs_in_the_mesh_fails(tmp_path):
    done = cli("verify", pipeline(tmp_path, ["two_faced"]))
    assert done.returncode == 1
    assert "two_faced, against the same stages, called in one process" in done.stdout
    assert "checks the serving and not the model" in done.stdout
    assert "mismatch  from offset 7: mesh 'worker', reference 'reference'" in done.stdout


def test_a_stage_that_differs_from_its_reference_fails(tmp_path):
    path = pipeline(tmp_path, ["double"])
    stage = verify(path)["stages"]["double"]
    assert (stage["reference"], stage["independent"]) == ("repetition by hand", True)
    assert results(stage) == {"text": "match", "data.extra": "skipped"}
    for times in (3, 0):
        assert verify(path, "--param", f"double.times={times}", status=1)["result"] == "mismatch"


def test_comparing_nothing_is_no_success(tmp_path):
    assert verify(pipeline(tmp_path, ["silent"]), status=1)["result"] == "nothing compared"


def test_mistakes_are_named(tmp_path):
    path = pipeline(tmp_path, ["missing"])
    for args, cause in ((["--image", "none.png"], "none.png"), ([], "unknown name 'missing'")):
        done = cli("verify", path, *args)
        assert done.returncode == 2 and cause in done.stderr


def test_each_model_family_matches_its_reference(tmp_path):
    """In one mesh, since each process takes seconds to import torch."""
    for name in ("chat", "spark"):
        (tmp_path / name).mkdir()
    stages = {
        "chat": {"uses": "chat", "model": tiny.causal_checkpoint(tmp_path / "chat")},
        "spark": {"uses": "spark", "model": spark_kit.checkpoint(tmp_path / "spark")},
    }
    path = write_pipeline(tmp_path, {n: keys | {"output": "text"} for n, keys in stages.items()})
    tools = [{"type": "function", "function": {"parameters": {}, "name": "f", "description": ""}}]
    report = verify(path, "--param", f"spark.tools={json.dumps(tools)}", "--param", "chat.system=S")
    chat, spark = report["stages"].values()
    assert (chat["reference"], chat["independent"]) == ("transformers' generate", True)
    assert "own Spark model" in spark["reference"] and not spark["independent"]
    assert results(chat)["token_ids"] == results(chat)["text"] == "match"
    assert results(spark)["token_ids"] == results(spark)["data.reasoning"] == "match"


def test_vision_matches_the_whole_model(tmp_path):
    stage = verify(vision_kit.checkpoint(tmp_path))["stages"]["answer"]
    assert (stage["reference"], stage["independent"]) == ("the whole model in transformers", True)
    assert results(stage)["token_ids"] == "match"


def grey(level, size=(4, 4)):
    return Chunk(image=encode_png(PIL.Image.new("L", size, level)))


def sound(level, samples=10, rate=8000):
    return Chunk(audio=Audio.from_samples(np.full(samples, level), rate))


def rows(*values):
    return Chunk(embeds=np.array(values)[:, None])


@pytest.mark.parametrize(
    ("expected", "same", "different"),
    [
        (Chunk(text="ab"), [Chunk(text="a"), Chunk(text="b")], [Chunk(text="a"), Chunk(text="ac")]),
        (
            Chunk(token_ids=[1, 2]),
            [Chunk(token_ids=[1]), Chunk(token_ids=[2])],
            [Chunk(token_ids=[1]), Chunk(token_ids=[1, 3]), Chunk()],
        ),
        (
            Chunk(embeds=torch.tensor([[100.0], [0], [torch.inf]], dtype=torch.bfloat16)),
            [rows(100.0), rows(0.09, np.inf)],
            [rows(100, 0.11, np.inf), rows(100, np.nan, np.inf), rows(100.0, 0, 0), rows(100.0)],
        ),
        (rows(2**60), [rows(2**60)], [rows(2**60 + 1)]),
        (
            sound(0.5),
            [sound(0.501, 4), sound(0.5, 6)],
            [sound(0.503), sound(0.5, 9), sound(0.5, rate=16000)],
        ),
        (grey(100), [grey(102)], [grey(103), grey(97), grey(100, (4, 5))]),
        (
            Chunk(data={"x": {"a": [1.0, "b"]}}),
            [Chunk(data={"x": {"a": [1.0001, "b"]}})],
            [Chunk(data={"x": value}) for value in ({"a": [1.1, "b"]}, {"b": 1}, None)],
        ),
    ],
)
def test_each_kind_has_its_tolerance(expected, same, different):
    ((name, values),) = fields([expected]).items()
    assert compare(fields(same)[name], values, Tolerance()).matches
    for chunk in different:
        assert not compare(fields([chunk]).get(name, []), values, Tolerance()).matches


def test_only_what_reaches_the_client_is_compared(tmp_path):
    (tmp_path / "narrow.py").write_text(
        "from stagemesh import Chunk\n"
        "from stagemesh_services.verify import Reference\n"
        "MADE = Chunk(text='a', token_ids=[1], data={'shown': 1, 'codes': 2})\n"
        "async def plain(request): yield MADE\n"
        "async def known(request): yield MADE\n"
        "plain.internal = known.internal = ('data.codes',)\n"
        "known.reference = Reference('mine', lambda case, stage: {stage: [MADE]})\n"
    )
    output = {"type": "text", "only": ["text", "data"]}
    stages = {name: {"uses": f"narrow:{name}", "output": output} for name in ("plain", "known")}
    report = json.loads(cli("verify", write_pipeline(tmp_path, stages), "--json").stdout)
    assert report["result"] == "match"
    assert [set(each["fields"]) for each in report["stages"].values()] == [
        {"text", "data.shown"}
    ] * 2
