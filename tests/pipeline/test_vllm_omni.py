"""vLLM-Omni's stage configs and deploy files."""

import copy
import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml

import stagemesh
from paths import DATA, SHARED
from stagemesh.pipeline import builtins
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.load import load_pipeline, parse_pipeline
from stagemesh.pipeline.spec import CodeSpec, Edge, Stage
from stagemesh.pipeline.vllm_omni import table
from stagemesh_coordinator.cli import main
from stagemesh_coordinator.cli.commands import check

OURS = DATA / "vllm_omni"
THEIRS = SHARED / "stage-args"
UPSTREAM = ("dynin_omni.yaml", "qwen2_5_omni_multiconnector.yaml", "qwen3_omni_moe.yaml")
needs_theirs = pytest.mark.skipif(not THEIRS.is_dir(), reason="needs vLLM-Omni's own files")
SAMPLES = [
    *(pytest.param(path, id=path.name) for path in sorted(OURS.iterdir())),
    *(pytest.param(THEIRS / name, id=name, marks=needs_theirs) for name in UPSTREAM),
]
# Four lines, to which a case adds a fifth.
ONE = (
    "stage_args:\n- stage_id: 0\n  engine_args: {model_arch: LlamaForCausalLM, model_stage: llm}\n"
    "  final_output: true\n"
)


@pytest.fixture
def write(tmp_path):
    def save(text, name="config.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setattr(check, "_is_worth_importing", lambda *_: False)  # Each would load torch.
    return lambda *args: (main([str(each) for each in args]), *capsys.readouterr())


def reasons(pipeline):
    return {each.key: each.reason for each in pipeline.ignored}


def leaves(value, keys=()):
    nested = isinstance(value, list) and any(isinstance(each, dict) for each in value)
    if value and (nested or isinstance(value, dict)):
        for key, each in enumerate(value) if nested else value.items():
            yield from leaves(each, (*keys, key))
    else:
        yield keys


def other(value):
    if isinstance(value, bool | int | float):
        return not value if isinstance(value, bool) else value + 2
    if isinstance(value, list):
        return [other(each) for each in value]
    return "4,5" if value is None or value[0].isdigit() or value == "cpu" else f"x{value}x"


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_key_takes_effect_or_is_listed(sample, tmp_path, command):
    """Changing a key that is not listed must show, and changing a listed one must not."""
    report = json.loads(command("check", sample, "--json")[1])
    listed = {(Path(each["source"]).name, each["key"]): each for each in report["ignored"]}
    text = command("check", sample)[1]
    for (name, key), each in listed.items():
        assert f"{name}:{each['line']}: {key}: {each['reason']}\n" in text
        line = Path(each["source"]).read_text().splitlines()[each["line"] - 1]
        assert key.rpartition(".")[2] in line

    def meaning():
        try:
            return load_pipeline(tmp_path / sample.name)
        except PipelineError:
            return None

    files = [sample, *([OURS / "deploy_base.yaml"] if sample.name == "deploy.yaml" else [])]
    for file in files:
        shutil.copyfile(file, tmp_path / file.name)
    assert (before := meaning())
    for file in files:
        written = yaml.safe_load(file.read_text())
        for keys in leaves(written):
            holder = changed = copy.deepcopy(written)
            for key in keys[:-1]:
                holder = holder[key]
            # An id is only a label, so it shows by clashing with the first stage's.
            clash = keys[-1] == "stage_id" and holder["stage_id"] > 0
            holder[keys[-1]] = 0 if clash else other(holder[keys[-1]])
            (tmp_path / file.name).write_text(json.dumps(changed))
            entry = listed.pop((file.name, ".".join(map(str, keys))), None)
            if entry is None:
                assert meaning() != before, f"{keys} is dropped in silence"
            # Another value for these is a thing that does have a meaning.
            elif not {"built into the stages", "it is empty"} & {entry["reason"]}:
                assert meaning() == before or keys[-2].startswith("input_conn"), keys
        shutil.copyfile(file, tmp_path / file.name)
    assert not listed


@pytest.mark.parametrize("flags", [(), ("--cpu", "--set", "limits.max_requests=3")])
@pytest.mark.parametrize("sample", SAMPLES)
def test_what_convert_prints_loads_to_the_same_pipeline(sample, flags, command):
    status, printed, _ = command("convert", sample, *flags)
    direct = load_pipeline(sample, flags[2:], cpu=bool(flags))
    assert status == 0
    assert repr(parse_pipeline(printed, direct.folder)) == repr(direct)
    assert all(f"#   {each}\n" in printed for each in direct.ignored)
    assert "vllm_omni" not in sys.modules


@pytest.mark.parametrize(
    "sample", [OURS / "three_stages.yaml", pytest.param(THEIRS / UPSTREAM[0], marks=needs_theirs)]
)
def test_dynin_maps_to_our_stages_and_transforms(sample):
    pipeline = load_pipeline(sample, model="some/dynin")
    assert [(s.name, s.uses, s.model, s.output) for s in pipeline.stages.values()] == [
        (f"token2{kind}", f"dynin_token2{kind}", "some/dynin", kind)
        for kind in ("text", "image", "audio")
    ]
    assert pipeline.edges[:2] == tuple(
        Edge(
            a,
            b,
            send=CodeSpec(f"dynin_{a}_to_{b}_full_payload"),
            receive=CodeSpec(f"dynin_{a}_to_{b}"),
        )
        for a, b in (("token2text", "token2image"), ("token2image", "token2audio"))
    )
    assert pipeline.stages["token2image"].devices == ("0",)


def test_set_and_cpu_apply_to_the_translation():
    overrides = ["stages.token2image.replicas=2", "stages.token2text.args.max_batch_size=9"]
    stages = load_pipeline(OURS / "three_stages.yaml", overrides, cpu=True).stages
    assert [stage.devices for stage in stages.values()] == [("cpu",), ("cpu", "cpu"), ("cpu",)]
    assert stages["token2text"].args == {"max_batch_size": 9, "dtype": "float32"}
    unknown = load_pipeline(OURS / "unknown_model.yaml", cpu=True)
    assert "CPU" in reasons(unknown)["stage_args.0.engine_args.tensor_parallel_size"]


def test_check_names_all_that_has_no_implementation(command, write):
    sample = OURS / "unknown_model.yaml"
    status, _, errors = command("check", sample)
    assert status == 2
    assert ":8: stage 'reader': 'ParrotForConditionalGeneration.reader' has no impl" in errors
    assert ":21: stage 'singer': 'ParrotForConditionalGeneration.singer' has no impl" in errors
    assert ":24: stage 'singer': 'my_package.glue.reader_to_singer' has no impl" in errors
    converted = write(command("convert", sample)[1])
    assert command("check", converted)[2].count("has no implementation") == 3
    with pytest.raises(PipelineError, match="has no implementation"):
        stagemesh.launch(converted)
    with pytest.raises(PipelineError, match="--model"):
        stagemesh.launch(OURS / "three_stages.yaml")


def test_a_function_that_only_ends_like_ours_is_not_taken_for_it(write):
    text = (OURS / "three_stages.yaml").read_text().replace("vllm_omni.model_ex", "mine.model_ex")
    edge = load_pipeline(write(text)).edges[0]
    assert edge.receive.uses.startswith("unimplemented.mine.")
    assert not edge.stream


def test_an_unknown_model_runs_once_its_code_is_named(write):
    write(
        "from stagemesh import Chunk\n"
        "async def read(request):\n"
        "    yield Chunk(text=str(request.params['stop_token_ids']))\n"
        "async def sing(request):\n"
        "    async for chunk in request.inputs:\n"
        "        yield Chunk(text=chunk.text + '!')\n",
        "parrot_stages.py",
    )
    config = write((OURS / "unknown_model.yaml").read_text())
    overrides = [
        "stages.reader.uses=parrot_stages:read",
        "stages.reader.args=",
        "stages.singer={uses: parrot_stages:sing, devices: 1, output: text}",
        "edges.0.receive=",
    ]
    with stagemesh.launch(config, overrides=overrides, cpu=True) as client:
        assert [(c.source, c.text) for c in client.generate("hi")] == [("singer", "[7, 9]!")]


@pytest.mark.parametrize(
    ("top", "window", "streams"),
    [
        ("", -1, False),
        ("", 4, True),
        ("async_chunk: true", -1, True),
        ("async_chunk: no", 4, False),
    ],
)
def test_whether_an_edge_streams(write, top, window, streams):
    text = (OURS / "unknown_model.yaml").read_text()
    text = text.replace("1, window_size: -1", f"1, window_size: {window}") + top
    assert load_pipeline(write(text)).edges[0].stream is streams


def test_a_repeated_stage_is_not_taken_for_ours(write):
    text = (OURS / "three_stages.yaml").read_text()
    stages = load_pipeline(write(text.replace("stage: token2image", "stage: token2text"))).stages
    assert list(stages) == ["token2text_0", "token2text_1", "token2audio"]
    assert stages["token2text_1"].uses.startswith("unimplemented.")


def test_a_deploy_file_inherits_key_by_key():
    pipeline = load_pipeline(OURS / "deploy.yaml", model="some/llama")
    args = {"dtype": "float16", "context_length": 512, "prefill_tokens": 128, "max_batch_size": 16}
    params = {"max_tokens": 64, "temperature": 0.0, "top_k": 0}
    stage = Stage("chat", "chat", "some/llama", "auto", ("2", "3"), args, params, "text")
    assert pipeline.stages == {"chat": stage}
    assert reasons(pipeline)["stages.0.devices"].endswith("deploy.yaml:5")


def test_a_deploy_file_gets_its_topology_from_the_checkpoint(write, monkeypatch):
    model = write('{"model_type": "talks"}', "weights/config.json").parent
    deploy = write("async_chunk: false\nstages:\n- {stage_id: 1, devices: 1, max_num_seqs: 3}")
    assert [s.uses for s in load_pipeline(deploy, model=model).stages.values()] == [
        "unimplemented.talks.stage_1"
    ]
    monkeypatch.setitem(builtins.builtin("checkpoints"), "talks", "voice")
    pipeline = load_pipeline(deploy, model=model)
    assert list(pipeline.stages) == ["listen", "think", "speak", "detect"]
    assert pipeline.stages["think"].devices == ("1",)
    assert pipeline.stages["think"].args["max_batch_size"] == 3
    assert all(edge.stream == (edge.source == "input") for edge in pipeline.edges)


@pytest.mark.parametrize("kind", ["LlamaForCausalLM", "smolvlm", "spark2_5"])
def test_a_deploy_file_does_not_get_a_built_ins_8_bit_weights(write, kind):
    model = write(json.dumps({"model_type": kind}), "weights/config.json").parent
    assert "int8" in {stage.cpu_weights for stage in load_pipeline(model).stages.values()}
    own = load_pipeline(write("stages:\n- {stage_id: 0, devices: cpu}"), model=model)
    assert {stage.cpu_weights for stage in own.stages.values()} == {"float"}


@pytest.mark.parametrize(
    ("settings", "devices"),
    [
        ("devices: '0,1,2,3', tensor_parallel_size: 2", ("0,1", "2,3")),
        ("devices: '0,1', tensor_parallel_size: 2", ("0,1", "2,3")),
        ("devices: [4, 5]", ("4", "5")),
        ("devices: 0", ("0", "1")),
        ("devices: 3", ("3", "3")),
        ("devices: cpu", ("cpu", "cpu")),
        ("devices: null", ("auto", "auto")),
    ],
)
def test_devices_are_shared_among_replicas(write, settings, devices):
    deploy = write(f"stages:\n- {{stage_id: 0, num_replicas: 2, {settings}}}")
    assert load_pipeline(deploy).stages["stage_0"].devices == devices


def test_rows_alone_add_a_model(monkeypatch):
    rows = """
        [models.parrot]
        architectures = ["Parrot*"]
        edges = [{from = "input", to = "singer"}, {from = "reader", to = "singer", only = ["data"]}]
        [models.parrot.stages.reader]
        uses = "birds:Reader"
        args = {"hf_overrides.rope" = "rope"}
        params = {top_k = "keep"}
        reasons = {stop_token_ids = "it knows"}
        [models.parrot.stages.singer]
        uses = "birds:Singer"
        args = {"connector.frames" = "chunk"}
        fixed = {engine = "torch", args = {loud = true}}
    """
    extended = table.parse_table((builtins.CONFIGS / "vllm_omni.toml").read_text() + rows)
    monkeypatch.setattr(table, "table", lambda: extended)
    pipeline = load_pipeline(OURS / "unknown_model.yaml")
    reader, singer = pipeline.stages.values()
    assert (reader.args, reader.params) == ({"rope": {"factor": 2.0}}, {"keep": 0})
    assert (singer.engine, singer.args) == ("torch", {"loud": True, "chunk": 12})
    assert [(edge.source, edge.only) for edge in pipeline.edges_into("singer")] == [
        ("reader", ("data",)),
        ("input", None),
    ]
    assert reasons(pipeline)["stage_args.0.default_sampling_params.stop_token_ids"] == "it knows"


def test_a_transform_can_be_built_into_the_stages(monkeypatch):
    (row,) = (each for each in table.table().models if "token2text" in each.stages)
    monkeypatch.setitem(row.transforms, "dynin_omni.token2text_to_token2image", "")
    pipeline = load_pipeline(OURS / "three_stages.yaml")
    assert pipeline.edges[0].receive is None
    assert reasons(pipeline)["stage_args.1.custom_process_input_func"] == "built into the stages"


@pytest.mark.parametrize(("kind", "uses"), [("Llama", "chat"), ("Spark2_5", "spark")])
def test_a_language_model_alone_is_a_chat_stage(write, kind, uses):
    text = ONE.replace("Llama", kind) + "  default_sampling_params: {top_k: -1}"
    stage = load_pipeline(write(text)).stages["llm"]
    assert (stage.uses, stage.params) == (uses, {"top_k": 0})


def test_quoted_numbers_and_old_style_flags(write):
    given = (
        "  default_sampling_params: {top_k: '-1', top_p: '0.5', max_tokens: '9', ignore_eos: no}"
    )
    params = load_pipeline(write(ONE + given)).stages["llm"].params
    assert params == {"top_k": 0, "top_p": 0.5, "max_tokens": 9, "ignore_eos": False}


def test_vllms_own_arguments_apply_on_a_gpu_and_must_fit_it(write, command):
    path = write(ONE + "  runtime: {devices: 1, num_replicas: 2}\n  gpu_memory_utilization: 0.6")
    stage = load_pipeline(path).stages["llm"]
    assert (stage.engine, stage.args) == ("vllm", {"gpu_memory_utilization": 0.6})
    assert f"{path}:6: `gpu_memory_utilization` adds up to 1.2" in command("check", path)[2]
    on_cpu = load_pipeline(path, cpu=True)
    assert (on_cpu.stages["llm"].engine, on_cpu.stages["llm"].args) == ("auto", {})
    assert list(reasons(on_cpu)) == ["stage_args.0.gpu_memory_utilization"]


def test_a_misspelt_key_is_listed_with_the_nearest(write):
    pipeline = load_pipeline(write(ONE + "  default_sampling_params: {temprature: 1}"))
    assert "did you mean 'temperature'?" in pipeline.ignored[0].reason


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("stage_args:", 1, "no stages"),
        ("stage_args: []", 1, "no stages"),
        ("stage_args: {a: 1}", 1, "a list of maps"),
        (ONE + "- 7", 5, "must be a map"),
        (ONE + "- {final_output: true}", 5, "no `stage_id`"),
        (ONE + "- stage_id: 0", 5, "duplicate `stage_id` 0"),
        (ONE + "- stage_id: two", 5, "whole number"),
        (ONE + "- stage_id: 1", 5, "feeds nothing"),
        (ONE + "stages: [{stage_id: 0}]", 5, "not both"),
        (ONE + "  runtime: fast", 5, "`runtime` must be a map"),
        (ONE + "  runtime: {devices: gpu}", 5, "GPU indices"),
        (ONE + "  runtime: {devices: '${oc.env:GPU}'}", 5, "not expanded"),
        (ONE + "  runtime: {max_batch_size: 0}", 5, "`max_batch_size` must be a whole number"),
        (ONE + "  runtime: {num_replicas: 9999}", 5, "at most"),
        (ONE + "  runtime: {num_replicas: 2, devices: '0,1,2'}", 5, "cannot be divided"),
        (ONE + "  engine_input_source: [3]", 5, "no stage has the `stage_id` 3"),
        (ONE + "  engine_input_source: [0]", 5, "cannot feed itself"),
        (ONE + "  default_sampling_params: {seed: .nan}", 5, "not a number"),
        (ONE + "  default_sampling_params: {top_p: high}", 5, "`top_p` must be a number"),
        (ONE + "runtime: {edges: [{from: 0}]}", 5, "needs `from` and `to`"),
        (ONE.replace("true", "maybe"), 4, "true or false"),
        (ONE.replace("true", "false"), 2, "no stage has an `output`"),
        ("\nbase_config: gone.yaml", 2, "not a file"),
        ("\nbase_config: config.yaml", 2, "does not end"),
        ("pipeline: GPT2LMHeadModel\nstages:\n- stage_id: 1", 3, "there is no stage 1"),
    ],
)
def test_an_error_names_the_line_in_the_users_file(write, text, line, message):
    path = write(text)
    with pytest.raises(PipelineError, match=message) as raised:
        load_pipeline(path)
    assert raised.value.origin == (str(path), line)


@pytest.mark.parametrize("name", ["unknown_model.yaml", "deploy_base.yaml"])
@pytest.mark.parametrize("junk", [None, "", -1, [], [[0]], [{"a": 1}], {"a": [{"b": {}}]}])
def test_junk_under_any_key_is_read_or_refused_with_a_line(write, name, junk):
    written = yaml.safe_load((OURS / name).read_text())
    for keys in {leaf[:end] for leaf in leaves(written) for end in range(1, len(leaf) + 1)}:
        holder = changed = copy.deepcopy(written)
        for key in keys[:-1]:
            holder = holder[key]
        holder[keys[-1]] = junk
        try:
            load_pipeline(write(json.dumps(changed)))
        except PipelineError as error:
            assert error.origin.line, keys


@pytest.mark.parametrize("where", ["connectors: {}", "runtime:\n  connectors: {}"])
def test_connectors_may_be_a_list(write, command, where):
    listed = "[{type: copy, source_stage: 0, target_stage: 1, fields: [{name: codes}]}]"
    path = write(ONE + "  input_connectors: {from_stage_0: copy}\n" + where.format(listed))
    code, out, _ = command("convert", path)
    assert code == 0 and "connectors.0.fields.0.name: each edge finds its own transport" in out
    assert parse_pipeline(out).stages == load_pipeline(write(ONE)).stages


def test_a_revision_reaches_the_stage(write, command):
    path = write(ONE + "  revision: '0123456'")
    assert parse_pipeline(command("convert", path)[1]).stages["llm"].revision == "0123456"
    assert not load_pipeline(path).ignored
    unknown = write(ONE.replace("LlamaForCausalLM", "New") + "  revision: v2")
    assert load_pipeline(unknown).stages["llm"].args == {"revision": "v2"}
    with pytest.raises(PipelineError, match=r"yaml:5: .*`revision` must be text .put it in quotes"):
        load_pipeline(write(ONE + "  revision: 0123456"))
