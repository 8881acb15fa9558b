"""Stored files keep their meaning. Add to tests/pipelines/v1; never edit what is there."""

import codecs

import pytest

from paths import DATA
from stagemesh.pipeline.dump import dump_pipeline
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.fingerprint import fingerprint
from stagemesh.pipeline.load import load_pipeline, parse_pipeline
from stagemesh.pipeline.spec import CodeSpec, Edge, Limits, Pipeline, Stage

V1 = DATA / "pipelines" / "v1"
BRANCH = {
    "rate": 0.0001,
    "language": "no",
    "since": "2024-01-31",
    "at": "10:30",
    "code": 10,
    "strict": True,
}


def pipeline(name, stages, edges, limits=(1024, 1024)):
    return Pipeline(name, {stage.name: stage for stage in stages}, edges, Limits(*limits), V1)


MEANINGS = {
    "minimal.yaml": pipeline(
        "minimal", [Stage("shout", "my_stages:shout", output="text")], (Edge("input", "shout"),)
    ),
    "voice.yaml": pipeline(
        "voice",
        [
            Stage("listen", "whisper", "openai/whisper-base", output="text"),
            Stage(
                "think",
                "chat",
                "HuggingFaceTB/SmolLM2-360M-Instruct",
                devices=("0",),
                args={"max_batch_size": 32},
                params={"temperature": 0.7},
                output="text",
            ),
            Stage("speak", "piper", output="audio"),
        ],
        (
            Edge("input", "listen", only=("audio",)),
            Edge("input", "think", only=("text", "messages")),
            Edge("listen", "think"),
            Edge("think", "speak", send=CodeSpec("sentences")),
        ),
    ),
    "diamond.yaml": pipeline(
        "every key",
        [
            Stage("split", "parts:split", "./weights"),
            Stage("on", "parts.branches:Branch", None, "torch", ("0,1", "0,1"), BRANCH),
            Stage(
                "no",
                "parts.branches:Branch",
                engine="vllm",
                devices=("1", "cpu"),
                args=BRANCH,
                params={"stop": ["END"], "seed": None, "7": 2**63 - 1},
            ),
            Stage("join", "parts:join", output="data", addresses=("join-0:7000", "[::1]:7001")),
        ],
        (
            Edge("split", "on", only=("text",)),
            Edge("split", "no", stream=False),
            Edge("no", "join", receive=CodeSpec("parts:scale", {"by": 2})),
            Edge("on", "join", send=CodeSpec("sentences")),
            Edge("input", "split"),
        ),
        limits=(8, 16),
    ),
}


@pytest.mark.parametrize("file", sorted(path.name for path in V1.iterdir()))
def test_meaning_and_round_trip(file):
    loaded = load_pipeline(V1 / file)
    # Unlike ==, repr tells 1 from true and sees the order of the stages.
    assert repr(loaded) == repr(MEANINGS[file])
    assert repr(parse_pipeline(dump_pipeline(loaded), V1)) == repr(loaded)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: f"---\n{text}---\n".encode(),
    ],
)
def test_as_editors_save_it(tmp_path, save):
    (tmp_path / "p.yaml").write_bytes(save((V1 / "diamond.yaml").read_text()))
    loaded, expected = load_pipeline(tmp_path / "p.yaml"), MEANINGS["diamond.yaml"]
    assert (loaded.stages, loaded.edges) == (expected.stages, expected.edges)


def test_dump_leaves_defaults_out():
    assert dump_pipeline(MEANINGS["minimal.yaml"]) == (
        "name: minimal\nstages:\n  shout:\n    uses: my_stages:shout\n    output: text\n"
    )


def test_fingerprint_is_the_same_in_every_release():
    assert fingerprint(MEANINGS["voice.yaml"], "think") == "13e9dae3765f61a4"


@pytest.mark.parametrize(
    ("override", "changed"),
    [
        ("stages.on.uses=parts:other", {"on"}),
        ("stages.on.model=m", {"on"}),
        ("stages.on.args.strict=1", {"on"}),
        ("stages.on.params.seed=1", {"on"}),
        ("stages.on.output=text", {"on"}),
        ("stages.on.revision=main", {"on"}),
        ("edges.0.only=audio", {"split", "on"}),
        ("edges.0.only=[text, data.x]", {"split", "on"}),
        ("edges.1.stream=true", {"split", "no"}),
        ("edges.2.receive.args.by=3", {"no", "join"}),
        ("edges.3.send=null", {"on", "join"}),
        ("stages.on.replicas=5", set()),
        ("stages.on.devices=cpu", set()),
        ("stages.on.engine=vllm", set()),
        ("stages.on.address=host:1", set()),
        ("stages.no.params={7: 9223372036854775807, seed: null, stop: [END]}", set()),
        ("limits.max_requests=1", set()),
        ("name=other", set()),
    ],
)
def test_what_changes_a_fingerprint(override, changed):
    old, new = MEANINGS["diamond.yaml"], load_pipeline(V1 / "diamond.yaml", [override])
    assert {n for n in old.stages if fingerprint(old, n) != fingerprint(new, n)} == changed


def test_an_output_counts_its_only_when_it_has_one():
    def digest(output):
        return fingerprint(parse_pipeline(f"stages: {{a: {{uses: m:f, output: {output}}}}}"), "a")

    assert digest("text") == digest("{type: text}") != digest("{type: text, only: text}")
    both = digest("{type: text, only: [text, data.x]}")
    assert (
        both == digest("{type: text, only: [data.x, text]}") != digest("{type: text, only: text}")
    )


@pytest.mark.parametrize("revision", ["main", "0123456", "12e4567"])
def test_a_revision_and_an_outputs_only_are_dumped_whole(revision):
    keys = f"uses: m:f, revision: '{revision}', output: {{type: text, only: [text, data.a.b]}}"
    pipeline = parse_pipeline(f"stages: {{a: {{{keys}}}}}")
    stage = Stage("a", "m:f", revision=revision, output="text", output_only=("text", "data.a.b"))
    assert pipeline.stages == parse_pipeline(dump_pipeline(pipeline)).stages == {"a": stage}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("revision: 0123456", "`revision` must be text .put it in quotes"),
        ("revision: 12e4567", "`revision` must be text .put it in quotes"),
        ("output: {only: [text]}", "`output` of stage 'a': `type` is missing"),
        ("output: {type: txt}", "did you mean 'text'"),
        ("output: {type: text, onyl: [text]}", "did you mean 'only'"),
        ("output: {type: text, only: []}", "`only` must be text or a list"),
        ("output: {type: text, only: [data.]}", "unknown field 'data.'"),
        ("output: {type: text, only: [text.x]}", "unknown field 'text.x'"),
    ],
)
def test_a_wrong_revision_or_output_is_refused(keys, said):
    with pytest.raises(PipelineError, match=said):
        parse_pipeline(f"stages: {{a: {{uses: m:f, {keys}}}}}")
