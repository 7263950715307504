"""The plan for vLLM, always; and real vLLM, with `pytest -m vllm -n 0` where it is installed."""

import importlib.util
from dataclasses import replace

import pytest

import gpuplan
from gpuplan.errors import BadInput
from gpuplan.job.spec.job import read_job
from gpuplan.launcher.engine.backends.vllm import engine_arguments
from gpuplan.launcher.engine.backends.vllm_limits import request_obstacle
from gpuplan.launcher.frontend.api_errors import ApiError
from gpuplan.launcher.frontend.deployments import DeploymentSpec
from gpuplan.launcher.frontend.kinds import (
    model_of,
)
from gpuplan.launcher.ipc.commands import PoolConfig
from gpuplan.launcher.ipc.events import Recovery
from gpuplan.launcher.pool.executor import LocalExecutor
from gpuplan.launcher.request import GenerateRequest, Sampling, ScoreRequest
from gpuplan.launcher.server.preprocess import Preprocessor
from gpuplan.planner.backends import NATIVE, VLLM
from gpuplan.planner.plan import Constraints, Workload
from tests.support.asking import Asking, holding_on, ledgers
from tests.support.commands import ROOT, SHARED, TableJob, as_in_csv, needs_shared, read_csv, until
from tests.support.commands import gpuplan as command
from tests.support.engines import assignment_of, planned
from tests.support.inline import run_inline
from tests.support.models import FAMILIES, Plain, prompts, save_tiny, sentences
from tests.support.servers import Server

LLAMA = SHARED / "measured/configs/meta-llama--Meta-Llama-3-70B"
HEAD_DIM = 64  # vLLM's attention kernels take only some sizes
DEVICES = "cpu:2x3GiB"
UNTAKEN = [("temperature", 2.5), ("temperature", 0.001), ("repetition_penalty", 1e300), ("repetition_penalty", 1e-300)]
needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")


@needs_shared
def test_vllm_is_given_the_sizes_that_free_memory_allows():
    plan = gpuplan.plan(LLAMA, hardware="shared-a6000", engine="vllm", dtype="float16")
    given = engine_arguments(assignment_of(model_of(read_job({"model": LLAMA})), plan, ""))
    placements = plan.replicas[0].placements
    assert (plan.backend.name, plan.precision.quantization) == ("vllm", None)
    assert given["tensor_parallel_size"] * given["pipeline_parallel_size"] == len(placements) > 1
    assert 512 + 256 <= given["max_model_len"] < plan.batch.kv_tokens
    for placement in placements:
        assert given["gpu_memory_utilization"] * placement.device.total_bytes < placement.device.free_bytes
    assert given["kv_cache_memory_bytes"] in [placement.footprint.kv_bytes for placement in placements]


@pytest.mark.parametrize("layout", [{"tensor": 2}, {"pipeline": 2}])
def test_a_split_vllm_replica_is_one_process_and_it_drives(tiny, layout):
    assignment = assignment_of(*planned(tiny("llama"), devices=DEVICES, engine="vllm", **layout), "")
    assert (assignment.ranks, assignment.driver) == (1, 0)
    assert len(assignment.placements(assignment.driver)) == 2


def test_the_stage_with_the_most_layers_has_cache_for_the_planned_tokens(tiny):
    model, plan = planned(tiny("llama", num_hidden_layers=3), devices=DEVICES, engine="vllm", pipeline=2)
    given = engine_arguments(assignment_of(model, plan, ""))
    assert sorted(len(placement.layers) for placement in plan.placements) == [1, 2]
    layer_bytes_per_token = plan.shape.kv_bytes_per_token("float32") // 3
    assert given["kv_cache_memory_bytes"] // (2 * layer_bytes_per_token) == plan.batch.kv_tokens


@pytest.mark.parametrize(("key", "value"), UNTAKEN)
def test_a_job_that_vllm_would_refuse_or_alter_has_no_vllm_plan(tiny, key, value):
    job = {"model": tiny("llama"), "tasks": {"calm": {"prompt": "{a}"}, "wild": {"prompt": "{a}", key: value}}}
    with pytest.raises(BadInput, match=f"the task `wild`: `{key}` is .* leave the flag out"):
        gpuplan.plan(job, devices="cpu", engine="vllm")
    assert gpuplan.plan(job, devices="cpu").fits


def test_the_command_refuses_such_a_job_before_loading(tiny, tmp_path):
    job = TableJob(tmp_path, tiny("llama"), ["x"], temperature=2.5)
    said = job.run("--engine", "vllm", status=2)
    assert "`temperature` is 2.5, and vLLM takes 0 (greedy) or 0.01 to 2" in said
    assert "plan:" not in job.log


@pytest.mark.parametrize("temperature", [2.5, 0.001])
def test_a_server_on_vllm_answers_400_to_such_a_temperature(tiny, temperature):
    job = read_job({"model": tiny("llama")})
    on_vllm, on_ours = (Preprocessor(model_of(job), job) for _ in range(2))
    params = replace(on_ours.defaults, temperature=temperature)
    on_vllm.set_pool(VLLM, 100)
    on_ours.set_pool(NATIVE, 100)
    with pytest.raises(ApiError, match=f"`temperature` is {temperature}") as refused:
        on_vllm.completions("x", 100, 1, params)
    assert refused.value.status == 400
    (question,) = on_ours.completions("x", 100, 1, params)
    assert question.request.sampling.temperature == temperature


def test_the_worker_keeps_from_vllm_only_what_is_out_of_range():
    def obstacle(**changes):
        return request_obstacle(replace(GenerateRequest(0, (0, 99), 8), **changes), context_tokens=10, vocab_size=100)

    for temperature in (0, 0.01, 2):
        assert obstacle(sampling=Sampling(temperature)) is None
    for key, value in UNTAKEN:
        assert f"`{key}`" in obstacle(sampling=Sampling(**{key: value}))
    assert "needs 11 tokens" in obstacle(max_new_tokens=9)
    assert "token 100" in obstacle(prompt=(100,))
    assert "token -1" in request_obstacle(ScoreRequest(0, (0,), (-1,)), context_tokens=10, vocab_size=100)


def test_it_is_proposed_only_where_it_suits(tiny, tmp_path):
    def is_proposed(keys, **options):
        slow = {"hardware": "a100-40gb", "engine": "generate"}
        plan = gpuplan.plan({"model": str(tiny("llama")), "prompt": "{text}"} | keys, **slow | options)
        return any(alternative.backend.name == "vllm" for alternative in plan.alternatives)

    assert gpuplan.plan(tiny("llama"), hardware="a100-40gb").backend.name == "tuned"
    assert is_proposed({}, batch=1)
    assert not is_proposed({"temperature": 5}, batch=1)
    assert not is_proposed({}, hardware=None, devices="cpu")
    if not importlib.util.find_spec("vllm"):
        assert "pip install vllm" in TableJob(tmp_path, tiny("llama"), ["x"]).run("--engine", "vllm", status=1)
    with pytest.raises(BadInput, match="quantize at load"):
        gpuplan.plan(tiny("llama"), engine="vllm", quantize="int8")


@pytest.mark.vllm
@needs_vllm
@pytest.mark.parametrize(
    ("family", "layout"), [("llama", "--tensor"), ("llama", "--pipeline"), ("gemma3", "--pipeline"), ("mistral3", None)]
)
def test_splits_and_vision_models_get_the_answers_of_generate(tiny, tmp_path, family, layout):
    sizes = {"head_dim": HEAD_DIM}
    if "text_config" in FAMILIES[family]:
        model = save_tiny(tmp_path / "model", family, text_config=FAMILIES[family]["text_config"] | sizes)
    else:
        model = tiny(family, num_hidden_layers=3, **sizes)  # so that the stages differ
    texts = sentences(6)
    job = TableJob(tmp_path, model, texts)
    job.run("--engine", "vllm", "--devices", DEVICES, *((layout, 2) if layout else ("--replicas", 1)))
    plain = Plain(model)
    assert job.answers == [as_in_csv(plain.chat(text, 12)) for text in texts]
    assert (job.report["plan"]["path"], job.recoveries) == ("vllm", [])
    until(lambda: not job.processes(), 20)


@pytest.mark.vllm
@needs_vllm
def test_no_request_kills_the_replica_or_changes_its_neighbours_answer(tiny):
    source = tiny("llama", head_dim=HEAD_DIM)
    model = model_of(read_job({"model": source}))
    good = GenerateRequest(0, prompts(1)[0], 6)
    extremes = [
        Sampling(temperature=2.0, top_k=2**31, seed=2**64 - 1),
        Sampling(temperature=0.01, top_p=1e-300, repetition_penalty=0.001),
        Sampling(temperature=0.01, repetition_penalty=1000.0),
    ]
    taken = [good, replace(good, stop_token_ids=(10**9,), min_tokens=6), *(replace(good, sampling=s) for s in extremes)]
    refused = {
        "`temperature` is 2.5": replace(good, sampling=Sampling(temperature=2.5)),
        "holds token 1000000": replace(good, prompt=(10**6,)),
        "vLLM was started for": replace(good, max_new_tokens=600),
        "vLLM refused this row: top_p": replace(good, sampling=Sampling(temperature=1.0, top_p=1.5)),
        "vLLM refused this row: The decoder prompt": replace(good, prompt=()),
    }
    requests = [replace(request, id=id) for id, request in enumerate([*taken, *refused.values()])]
    constraints = Constraints(devices="cpu:1x3GiB", engine="vllm", dtype="float32")
    events, results = [], {}
    need = DeploymentSpec(model.checkpoint, model.shape, Workload(60, 200, 20), constraints)
    pool = LocalExecutor.live(constraints).prepare(need, False, events.append).start(PoolConfig(), events.append)
    try:
        pool.submit(requests)
        until(lambda: results.update({r.id: r for r in pool.poll(0.2)}) or len(results) == len(requests), 300)
    finally:
        pool.close()
    assert not [event for event in events if isinstance(event, Recovery)]
    assert results[0].tokens == results[1].tokens == Plain(source).generate(good.prompt, 6, eos_token_id=None)[0]
    for id in range(len(taken)):
        assert len(results[id].tokens) == 6
    for id, words in enumerate(refused, len(taken)):
        assert words in results[id].error


@pytest.mark.vllm
@needs_vllm
def test_a_server_turns_away_what_vllm_cannot_take_and_goes_on(tiny, tmp_path):
    model = tiny("llama", head_dim=HEAD_DIM, max_position_embeddings=8192)
    with Server(tmp_path, model, "--engine", "vllm", "--input-tokens", 64, "--batch", 16) as server:
        until(lambda: server.http.get("/health").status_code == 200, 300)
        server.post("/v1/completions", 400, prompt="x", temperature=2.5)
        server.post("/generate/", 400, text=["x"], do_sample=True, temperature=0.001)
        too_long = server.post("/v1/completions", 400, prompt="x", max_tokens=3000)
        assert "do not fit in 2,304 tokens" in too_long["error"]["message"]  # less than the KV cache holds
        reply = server.post("/generate/", text=["x"], max_new_tokens=5, min_length=50, eos_token_id=10**6)
        assert reply["num_generated_tokens"] == [5]
        fields = {"logit_bias": {70: 100}, "presence_penalty": 1, "min_p": 0.1, "echo": True, "logprobs": 1}
        (choice,) = server.post("/v1/completions", prompt="ab", max_tokens=3, **fields)["choices"]
        assert choice["text"] == "ab" + Plain(model).tokenizer.decode([70] * 3)
        assert len(choice["logprobs"]["token_logprobs"]) == len(Plain(model).tokenizer.encode("ab")) + 3
        assert server.metric("recoveries_total") == 0


@pytest.mark.vllm
@needs_vllm
def test_a_loaded_model_refuses_one_call_and_answers_text_schemas_and_scores(tiny):
    source = tiny("llama", head_dim=HEAD_DIM)
    with gpuplan.load(source, devices="cpu:1x3GiB", engine="vllm", dtype="float32", max_new_tokens=6) as model:
        with pytest.warns(UserWarning, match="`temperature` is 2.5, .* leave the flag out"):
            assert model.generate("fever", temperature=2.5) is None
        assert model.generate("fever") == Plain(source).chat("fever", 6)

        schema = {
            "type": "object",
            "required": ["a"],
            "properties": {"a": {"type": "array", "items": {"enum": [1, None]}, "maxItems": 3}},
        }
        for job, column in (
            ({"schema": schema, "max_new_tokens": 40}, "a"),
            ({"kind": "score", "pair": "{text}"}, "logprob"),
        ):
            job |= {"prompt": "{text}"}
            ours = run_inline(job | {"model": source}, sentences(3))[column]
            theirs = [row[column] for row in model.run({"max_new_tokens": None} | job, sentences(3))]
            assert None not in ours
            assert theirs == (pytest.approx(ours, abs=1e-3) if column == "logprob" else ours)


@needs_shared
@pytest.mark.vllm
@needs_vllm
@pytest.mark.parametrize(("job", "table"), [("summarise.yaml", "validation.csv"), ("judge.yaml", "summaries.csv")])
def test_stories_1_and_3_get_our_own_engines_answers(job, table, tmp_path):
    tables = []
    for engine in ("tuned", "vllm"):
        flags = ["-o", tmp_path / f"{engine}.csv", "--limit", 8, "--dtype", "float32", "--engine", engine]
        done = command("run", ROOT / "examples" / job, SHARED / "data/mts-dialog" / table, *flags)
        assert done.returncode == 0, done.stderr
        tables.append(read_csv(tmp_path / f"{engine}.csv"))
    for ours, theirs in zip(*tables, strict=True):
        means = [name for name in ours if name.endswith("_mean")]
        assert [float(theirs.pop(n)) for n in means] == pytest.approx([float(ours.pop(n)) for n in means], abs=1e-3)
        assert theirs == ours


@pytest.mark.vllm
@needs_vllm
def test_an_ask_starts_vllm_again_with_a_smaller_cache(tiny, tmp_path):
    devices = "cpu:1x3GiB"
    job = TableJob(tmp_path, tiny("llama", head_dim=256), sentences(600), max_new_tokens=300, temperature=1.0, seed=1)
    process = job.start("--devices", devices, "--engine", "vllm", "--batch", 64, "--verbose")
    until(lambda: ": ready" in job.log, 400)
    (ledger,) = ledgers(devices)
    holding = holding_on(ledger)
    spare_bytes = (holding.budget_bytes - holding.floor_bytes) // 2
    with Asking(ledger.device.total_bytes - holding.budget_bytes + spare_bytes, devices) as asking:
        asking.granted()
        until(lambda: job.log.count(": ready") == 2, 400)
        assert holding_on(ledgers(devices)[0]).budget_bytes <= holding.budget_bytes - spare_bytes
        process.terminate()
        job.wait(process, 130)
    assert job.log.count("starting vLLM again with a smaller cache") == 1
