import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paths import DATA
from stagemesh.pipeline.dump import dump_pipeline
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.load import load_pipeline, parse_pipeline
from stagemesh.pipeline.yaml_reader import decode

DIAMOND = DATA / "pipelines/v1/diamond.yaml"
# Four lines, to which a case adds a fifth.
TWO = "stages:\n  a: {uses: x, output: text}\n  b: {uses: x, output: text}\nedges:\n"
ONE = "stages:\n  a:\n    uses: x\n    output: text\n"
BOMB = "x-0: &0 [a, a]\n" + "".join(f"x-{n + 1}: &{n + 1} [*{n}, *{n}]\n" for n in range(30))
TOWER = "x-0: &0 []\n" + "".join(f"x-{n + 1}: &{n + 1} [*{n}]\n" for n in range(2000))
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

REFUSED = [
    ("", 1, "must be a map"),
    ("name: x", 1, "`stages` must be a map"),
    ("stages:\n- uses: x", 1, "not a list"),
    (ONE + "edge: []", 5, "unknown key 'edge'; did you mean 'edges'?"),
    (ONE + "    replica: 2", 5, "did you mean 'replicas'?"),
    (ONE + "    uses: y", 5, "duplicate key 'uses'; the first is on line 3"),
    (ONE + "  a: {uses: y}", 5, "duplicate key 'a'"),
    (ONE + "  A: {uses: y}", 5, "differ only in case"),
    ("name:\xa0x\n" + ONE, 1, "a no-break space"),
    ("version: '2'", 1, "upgrade stagemesh"),
    (ONE + "\tmodel: m", 5, "a tab"),
    (ONE + "      model: m", 5, "check the indentation"),
    (ONE + "  b: {uses: x}", 5, "'b' feeds nothing"),
    (ONE + "  b: {output: text}", 5, "`uses` is missing"),
    (ONE + "  b: {uses: dir/file.py}", 5, "module:name"),
    (ONE + "  input: {uses: x}", 5, "stands for the client"),
    (ONE + "  client: {uses: x}", 5, "stands for the client"),
    (ONE + "  ../b: {uses: x}", 5, "cannot name a stage"),
    (ONE + "  b: {uses: x, devices: 0,1}", 5, "quote a value that holds a comma"),
    (ONE + "    engine: vlm", 5, "did you mean 'vllm'?"),
    (ONE + "    model: 7", 5, "put it in quotes"),
    (ONE + '    model: "a\\0"', 5, "visible characters"),
    (ONE + "    replicas: 0", 5, "whole number"),
    (ONE + "    replicas: true", 5, "whole number"),
    (ONE + "    replicas: 99999999999", 5, "whole number"),
    (ONE + "    replicas: 3\n    devices: [0, 1]", 5, "`replicas` is 3 but `devices` lists 2"),
    (ONE + "    devices: -1", 5, "GPU indices"),
    (ONE + "    devices: 0,0", 5, "distinct"),
    (ONE + "    devices: []", 5, "must list"),
    (ONE + "    address: host", 5, "HOST:PORT"),
    (ONE + "    address: 5000", 5, "HOST:PORT"),
    (ONE + "    address: host:70000", 5, "HOST:PORT"),
    (ONE + "    address: http://host:80", 5, "HOST:PORT"),
    (ONE + "    address: [h:1, h:1]", 5, "twice"),
    (ONE + "    args: [1]", 5, "must be a map"),
    (ONE + "    args: {n:1}", 5, "space after the colon"),
    (ONE + "    args:\n      n: 9223372036854775808", 6, "`args.n` does not fit in 64 bits"),
    (ONE + "    args: {n: .nan}", 5, "not a number"),
    (ONE + "    args: {n: " + "[" * 30 + "]" * 30 + "}", 5, "nested more than 24"),
    (ONE + "    args: !!python/object:os.system {}", 5, "not supported"),
    (ONE + "    args: {d: !!timestamp 2024-01-01}", 5, "not supported"),
    (ONE + '    args: {d: "\\ud800"}', 5, "half of a character"),
    (ONE + '    args: {d: "\\UFFFFFFFF"}', 5, "not valid YAML"),
    (ONE + "    args: &loop {a: *loop}", 5, "no finished &loop"),
    (ONE + "    args: {[a]: 1}", 5, "a key must be text"),
    (ONE + "    <<: 1", 5, "<< takes a map"),
    (ONE + "limits: {max_request: 1}", 5, "did you mean 'max_requests'?"),
    (ONE + "limits: {max_requests: 0}", 5, "whole number"),
    (ONE + "version: 2\nnew_key: 1", 5, "upgrade stagemesh"),
    (ONE + "version: 0", 5, "whole number"),
    (ONE + "---\n" + ONE, 6, "a second document"),
    (ONE + "\0", 5, "U+0000"),
    ("stages:\n  a: {uses: x}", 1, "no stage has an `output`"),
    ("stages:\n  a: {uses: x, output: txt}", 2, "did you mean 'text'?"),
    (TWO + "- {from: a, to: c}", 5, "unknown stage 'c'"),
    (TWO + "- {from: inputs, to: a}", 5, "did you mean 'input'?"),
    (TWO + "- {from: a}", 5, "`to` is missing"),
    (TWO + "- a -> b", 5, "must be a map"),
    (TWO + "- {from: a, to: a}", 5, "cannot feed itself"),
    (TWO + "- {from: a, to: client}", 5, "give the stage an `output`"),
    (TWO + "- {from: a, to: b}\n- {from: a, to: b}", 6, "duplicate edge a -> b"),
    (TWO + "- {from: a, to: b}\n- {from: b, to: a}", 6, "cycle: a -> b -> a"),
    (TWO + "- {from: a, to: b, only: [embed]}", 5, "did you mean 'embeds'?"),
    (TWO + "- {from: a, to: b, only: []}", 5, "not an empty list"),
    (TWO + "- {from: a, to: b, stream: maybe}", 5, "true or false"),
    (TWO + "- {from: a, to: b, send: {use: x}}", 5, "did you mean 'uses'?"),
    (TWO + "- {from: input, to: b, send: x}", 5, "use `receive`"),
    (BOMB, 15, "once aliases are written out"),
    (TOWER, 41, "levels deep"),
    ("[" * 100_000, 1, "levels deep"),
]


@pytest.mark.parametrize(("text", "line", "message"), REFUSED, ids=[each[2] for each in REFUSED])
def test_refusal_names_file_line_and_cause(tmp_path, text, line, message):
    path = tmp_path / "p.yaml"
    path.write_text(text)
    with pytest.raises(PipelineError) as raised:
        load_pipeline(path)
    assert str(raised.value).startswith(f"{path}:{line}: ")
    assert message in raised.value.message


@pytest.mark.parametrize(
    ("raw", "message"),
    [(b"name: x\n# caf\xe9", "p.yaml:2: this is not UTF-8"), (b"#" * (2 << 20), "too large")],
    ids=["latin-1", "large"],
)
def test_files_that_are_not_pipelines(tmp_path, raw, message):
    (tmp_path / "p.yaml").write_bytes(raw)
    with pytest.raises(PipelineError, match=message):
        load_pipeline(tmp_path / "p.yaml")


@pytest.mark.parametrize(
    ("written", "devices"),
    [
        ("0", ("0",)),
        ("0,1", ("0,1",)),
        ("'1, 0'", ("1,0",)),
        ("[0, 1]", ("0", "1")),
        ("['0,1', [2, 3]]", ("0,1", "2,3")),
        ("cuda:2", ("2",)),
        ("cuda", ("0",)),
        ("CPU", ("cpu",)),
        ("", ("auto",)),
    ],
)
def test_spellings_of_devices(written, devices):
    assert parse_pipeline(f"{ONE}    devices: {written}", None).stages["a"].devices == devices


def test_spellings_that_can_mean_only_one_thing():
    name = "a\xa0\U0001f469\u200d\U0001f3a8"
    pipeline = parse_pipeline(f"{ONE}    replicas: '2'\n    engine: vLLM\nname: {name}", None)
    stage = pipeline.stages["a"]
    assert (pipeline.name, stage.replicas, stage.engine) == (name, 2, "vllm")


@seeded
@given(st.binary(max_size=60))
def test_junk_is_refused(raw):
    with pytest.raises(PipelineError):
        parse_pipeline(decode(raw, "junk"), None)


PIECES = [*"[]{}:,-?&*!|>'\"#%\\\t\n \0\x85", "<<", "*branch", "null", "1", "true", "[]", "{}", ""]


@seeded
@given(st.lists(st.tuples(st.integers(0, 700), st.integers(0, 9), st.sampled_from(PIECES))))
def test_a_damaged_file_is_refused_or_round_trips(edits):
    text = DIAMOND.read_text()
    for at, cut, piece in edits[:3]:
        text = text[:at] + piece + text[at + cut :]
    try:
        pipeline = parse_pipeline(text, None)
    except PipelineError as error:
        assert error.origin.line
    else:
        assert parse_pipeline(dump_pipeline(pipeline), None) == pipeline


@pytest.mark.parametrize(
    "key",
    [
        *("version", "name", "stages", "edges", "limits", "limits.max_requests", "edges.0"),
        *(f"stages.on.{key}" for key in ("uses", "model", "engine", "devices", "replicas")),
        *(f"stages.on.{key}" for key in ("args", "params", "output", "address")),
        *(f"edges.0.{key}" for key in ("from", "to", "only", "send", "receive", "stream")),
    ],
)
def test_a_value_of_any_type_raises_nothing_else(key):
    for value in ("null", "true", "-1", ".inf", "''", "x", "[]", "[[{}]]", "[null]", "{uses: []}"):
        with contextlib.suppress(PipelineError):
            pipeline = load_pipeline(DIAMOND, [f"{key}={value}"])
            assert parse_pipeline(dump_pipeline(pipeline), pipeline.folder) == pipeline


TRICKY = st.sampled_from(["1e-4", "no", "0o7", "<<", "~", "", " a", "nUll", "a: b", "\x85", "1_0"])
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
    | TRICKY,
    lambda inner: (
        st.lists(inner)
        | st.dictionaries((st.text() | TRICKY).filter(lambda k: ":" not in k), inner)
    ),
    max_leaves=8,
)


@seeded
@given(VALUES)
def test_any_value_survives_json_and_a_dump(value):
    args = json.dumps({"v": value})
    text = f"{TWO}- {{from: a, to: b, send: {{uses: t, args: {args}}}}}\n"
    pipeline = parse_pipeline(text.replace("uses: x", f"uses: x, args: {args}", 1), None)
    again = parse_pipeline(dump_pipeline(pipeline), None)
    assert repr(again.stages["a"].args) == repr(again.edges[0].send.args) == repr({"v": value})
