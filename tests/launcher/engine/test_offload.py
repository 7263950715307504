"""Weights that are streamed from host memory give the resident model's answers."""

import contextlib
import os
from collections import Counter
from dataclasses import replace

import peft
import pytest
import torch

from gpuplan.errors import BadInput
from gpuplan.launcher.engine.offload.host_store import Region
from gpuplan.launcher.engine.offload.streamer import WeightStreamer
from gpuplan.launcher.pool.pool import Pool
from tests.launcher.worker.test_adapters import answers_of, save_adapter
from tests.support.engines import Local, assignment_of, offloading, requests_for
from tests.support.models import FAMILIES, prompts
from tests.support.packing import save_packed
from tests.support.pools import pool_of

ALL = 100
REQUESTS = requests_for(prompts(4), 6)
MANY_EXPERTS = {"num_experts": 32, "num_hidden_layers": 5}
USUAL = ["llama", "gpt2", "qwen3_moe", "gpt_oss", "qwen3_5_text", "deepseek_v3"]


def tokens_of(local, **batch):
    return [result.tokens for result in local.run(REQUESTS, **batch)]


@pytest.mark.parametrize(
    "family", [*USUAL, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in FAMILIES if name not in USUAL)]
)
def test_every_kind_of_layer(family, tiny):
    streamed = Local(tiny(family), offloaded=ALL)
    assert streamed.assignment.replica.offloads
    assert tokens_of(streamed) == tokens_of(Local(tiny(family)))


@pytest.mark.parametrize(
    ("family", "format", "quantize"),
    [
        ("qwen3_moe", "gptq act-order", "never"),
        ("gpt_oss", "mxfp4", "never"),
        ("llama", None, "int8"),
        ("qwen3_moe", None, "nf4"),
    ],
)
def test_packed_weights(family, format, quantize, tiny, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64} | ({"moe_intermediate_size": 32} if "moe" in family else {})
    folder = tiny(family, **sizes)
    if format:
        folder, _ = save_packed(folder, tmp_path, format)
    streamed = Local(folder, offloaded=ALL, quantize=quantize)
    (placement,) = streamed.assignment.replica.placements
    assert any(part.kind == "linear" for part in placement.offload.parts) == (quantize != "nf4")
    assert tokens_of(streamed) == tokens_of(Local(folder, quantize=quantize))
    held_bytes = os.stat(streamed.assignment.host_copy).st_blocks * 512
    assert placement.offload.host_bytes <= held_bytes <= 2 * placement.offload.host_bytes


def test_a_small_step_copies_only_its_own_experts_and_a_large_one_all(tiny, monkeypatch):
    model = tiny("qwen3_moe", **MANY_EXPERTS)
    streamed = Local(model, offloaded=5)
    (placement,) = streamed.assignment.replica.placements
    assert {part.kind for part in placement.offload.parts} == {"experts"}
    copied, copy_to = [], Region.copy_to
    monkeypatch.setattr(Region, "copy_to", lambda *both: (copied.append(len(both[1])), copy_to(*both)))
    shares = []
    for prompt_tokens in (1, 60, 60):  # the first long step also fetches ahead for the next
        copied.clear()
        streamed.run(requests_for([tuple(range(3, 3 + prompt_tokens))], 1))
        shares.append(sum(copied) / placement.offload.host_bytes)
    assert (shares[0], shares[2]) == (2 / 32, 1)
    assert tokens_of(streamed) == tokens_of(Local(model))


class ClockedStream:
    """Knows how much of each stream's work must have ended before its own next begins."""

    current = None

    def __init__(self):
        self.clock = Counter()

    def tick(self):
        self.clock[self] += 1
        return self, self.clock[self]

    def follows(self, work):
        return work is None or self.clock[work[0]] >= work[1]

    def record_event(self):
        return Counter(self.clock)

    def wait_event(self, event):
        self.clock |= event

    def wait_stream(self, other):
        self.clock |= other.clock


@pytest.fixture
def races(tiny, monkeypatch):
    """Run a model on two such streams, and give the accesses to a buffer that nothing orders."""
    compute, found, last_read, last_write = ClockedStream(), set(), {}, {}
    running = [compute]

    @contextlib.contextmanager
    def on(stream):
        running.append(stream)
        yield
        running.pop()

    def write(region, target, offset, copy_to=Region.copy_to):
        place = target.untyped_storage().data_ptr()
        if not running[-1].follows(last_read.get(place)):
            found.add("reused before its layer is done")
        last_write[place] = running[-1].tick()
        copy_to(region, target, offset)

    def read(module, *_):
        for place in (parameter.untyped_storage().data_ptr() for parameter in module.parameters(recurse=False)):
            if not compute.follows(last_write.get(place)):
                found.add("read before it has arrived")
            last_read[place] = compute.tick()

    def run():
        model = tiny("qwen3_moe", **MANY_EXPERTS)
        for name, fake in (("Stream", ClockedStream), ("stream", on), ("current_stream", lambda: compute)):
            monkeypatch.setattr(torch.cpu, name, fake)
        monkeypatch.setattr(Region, "copy_to", write)
        streamed = Local(model, offloaded=ALL)
        for module in streamed.module.modules():
            module.register_forward_hook(read)
        is_right = tokens_of(streamed) == tokens_of(Local(model))
        assert len(last_write) == 12 and compute not in {stream for stream, _ in last_write.values()}
        return found | (set() if is_right else {"wrong answers"})

    return run


def test_no_buffer_is_reused_before_its_layer_is_done_or_read_before_it_has_arrived(races):
    assert races() == set()


def copying_too_early(self, part, *_, before=WeightStreamer._before_linear):
    before(self, part)
    self._fetch(part.successor)


@pytest.mark.parametrize(
    ("owner", "name", "wrong", "fault"),
    [
        (ClockedStream, "wait_stream", lambda *_: None, "reused before its layer is done"),
        (WeightStreamer, "_await", lambda *_: None, "read before it has arrived"),
        (WeightStreamer, "_before_linear", copying_too_early, "wrong answers"),
    ],
)
def test_that_check_finds_a_planted_bug(owner, name, wrong, fault, races, monkeypatch):
    monkeypatch.setattr(owner, name, wrong)
    assert fault in races()


def test_a_lora_on_experts_is_applied_and_an_adapter_that_reads_its_base_is_refused(tiny, tmp_path):
    base = tiny("qwen3_moe")
    on_experts = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=["mlp.experts.down_proj"])
    lora = save_adapter(tmp_path / "lora", base, on_experts)
    assert answers_of(Local(base, adapter=lora, offloaded=ALL)) == answers_of(Local(base, adapter=lora))
    dora = save_adapter(tmp_path / "dora", base, peft.LoraConfig(r=2, target_modules=["q_proj"], use_dora=True))
    with pytest.raises(BadInput, match="Pass --no-offload"):
        Local(base, adapter=dora, offloaded=ALL)


@pytest.mark.parametrize("layout", [{"pipeline": 2}, {"replicas": 2}], ids=str)
def test_stages_and_replicas_share_one_copy_which_goes_with_them(layout, tiny, monkeypatch):
    def start(pool, plan, replica, start=Pool._start):
        assignment = replace(assignment_of(pool, plan, ""), replica=replica)
        start(pool, plan, offloading(assignment, ALL).replica)

    monkeypatch.setattr(Pool, "_start", start)
    model = tiny("llama", num_hidden_layers=8, hidden_size=128)
    with pool_of(model, devices="cpu:2", **layout) as driven:
        driven.until(lambda: all(replica.ready for replica in driven.pool.replicas))
        assert [result.tokens for result in driven.answer(REQUESTS)] == tokens_of(Local(model))
        (path,) = {replica.assignment.host_copy for replica in driven.pool.replicas}
        parts = {
            part for one in driven.pool.replicas for p in one.assignment.replica.placements for part in p.offload.parts
        }
        status = os.stat(path)
        assert status.st_blocks * 512 == pytest.approx(sum(part.n_bytes for part in parts), rel=0.05)
        assert (len(parts), driven.told()) == (8, [])
    assert not os.path.exists(path) or os.stat(path).st_ino != status.st_ino
