"""Each kernel's warm-up trial, in bfloat16: it accepts the kernel, and rejects copies of it with a planted bug."""
# ruff: noqa: E501

import importlib
import importlib.util
from dataclasses import replace
from pathlib import Path

import pytest

from gpuplan.launcher.doctor.path_checks import BUILDS_ON
from gpuplan.launcher.engine.fast_paths import attention_trial
from gpuplan.launcher.engine.fast_paths.trial_runner import TrialRunner
from gpuplan.launcher.engine.fast_paths.triton_paths import enable_packed_paths, enable_triton_paths
from gpuplan.launcher.ipc.messages import FastPathStatus
from gpuplan.planner.fast_paths import (
    CHUNKED_SCAN,
    EXPANDED_MLA,
    FP8_PRODUCTS,
    FUSED_CONVOLUTION,
    FUSED_EXPERTS,
    FUSED_LAYERS,
    FUSED_PRODUCTS,
    FUSED_SAMPLING,
    FUSED_SCAN,
    FUSED_WIDENING,
    PAGED,
    PAGED_DECODE,
)
from tests.launcher.engine.kernels.setting import ON_TTSEM
from tests.support.engines import CPU, Local, load, planned
from tests.support.packing import save_packed

pytestmark = [
    pytest.mark.skipif(not ON_TTSEM, reason="it needs TTSEM=1, where a planted bug can do no harm"),
    pytest.mark.values_alone,
]

# For each kernel: its file, its path, and for each bug the right source and what replaces it.
BUGS = {
    ("_store_kernel", "attention", PAGED): {
        "values not stored": ("    if PLANES == 2:\n        values = tl.load(value", "    if PLANES == 3:\n        values = tl.load(value"),
        "keys 5% off": ("tl.store(target, keys, mask)", "tl.store(target, keys * 1.05, mask)"),
        "last element lost": ("mask = offsets < KV_HEADS * HEAD_DIM", "mask = offsets < KV_HEADS * HEAD_DIM - 1"),
        "wrong token stride": ("token * value_token_stride", "token * KV_HEADS * HEAD_DIM"),
    },
    ("_attention_kernel", "attention", PAGED): {
        "unsplit decode reads 64 keys": (
            "range(start, stop, BLOCK_N)",
            "range(start, tl.where((num_tokens == 1) & (num_splits == 1), tl.minimum(stop, 64), stop), BLOCK_N)",
        ),
        "each split reads 64 keys": (
            "range(start, stop, BLOCK_N)",
            "range(start, tl.where(num_splits > 1, tl.minimum(stop, start + 64), stop), BLOCK_N)",
        ),
        "scale 5% off": ("scores *= scale", "scores *= scale * 1.05"),
        "output 5% off": ("weighted / total[:, None]", "1.05 * weighted / total[:, None]"),
        "no rescaling": ("weighted * rescale[:, None]", "weighted"),
        "padded rows write": ("total[:, None], query_mask)", "total[:, None], (dims < VALUE_DIM)[None, :])"),
    },
    ("_attention_kernel", "attention", PAGED_DECODE): {
        "plain sums 5% off": ("return total + tl.sum(", "return total + 1.05 * tl.sum("),
        "plain sums start again": ("return total + tl.sum(", "return tl.sum("),
        "keys and values truncated": ("right.to(tl.float32)[None", "right.to(tl.int32)[None"),
    },
    ("ExpandingBackend", "expanding", EXPANDED_MLA): {
        "contexts overlap": ("start += len(slots)", "start += 0"),
        "no rotary part": ("plain_dim:] = rotary[:, None]", "plain_dim:] = 0"),
        "short prompts lost": ("whole.decode_tiles, others)", "whole.decode_tiles, [])"),
    },
    ("_merge_splits_kernel", "attention", PAGED): {
        "last split lost": ("splits < num_splits, other=float", "splits < num_splits - 1, other=float"),
        "padded splits count": ('splits < num_splits, other=float("-inf"))', "splits < num_splits, other=0.0)"),
        "output 5% off": ("/ tl.sum(weights, 0)", "/ tl.sum(weights, 0) * 1.05"),
    },
    ("_rms_norm_kernel", "pointwise", FUSED_LAYERS): {
        "padded rows write": ("normalized, mask)", "normalized, (columns < WIDTH)[None, :])"),
        "no eps": ("/ WIDTH + eps)", "/ WIDTH)"),
        "scale 5% off": ("x * inverse_rms[:, None]", "1.05 * x * inverse_rms[:, None]"),
        "slice taken as contiguous": ("rows // inner_rows * outer_stride + rows % inner_rows * inner_stride", "rows * WIDTH"),
    },
    ("_rope_kernel", "pointwise", FUSED_LAYERS): {
        "one token's angles": ("sin += token * ANGLES", "sin += 0"),
        "sine 5% off": ("- second * tl.load(sin + dims, mask)", "- 1.05 * second * tl.load(sin + dims, mask)"),
        "padded lanes write": ("rotated_second, mask)", "rotated_second)"),
    },
    ("_gated_activation_kernel", "pointwise", FUSED_LAYERS): {
        "padded columns write": ("product, mask)", "product)"),
        "output 5% off": ("product = x *", "product = 1.05 * x *"),
        "last columns lost": ("mask = columns < width\n", "mask = columns < width - 8\n"),
    },
    ("_clamped_swiglu_kernel", "pointwise", FUSED_EXPERTS): {
        "gate and up swapped": ("gates, ups = both", "ups, gates = both"),
        "alpha lost": ("tl.sigmoid(alpha * gates)", "tl.sigmoid(gates)"),
        "no clamp": ("    gates = tl.minimum(gates, limit, tl.PropagateNan.ALL)\n", ""),
    },
    ("_sort_pairs_kernel", "experts", FUSED_EXPERTS): {
        "one pass counts": ("other=expert) < expert", "other=expert) + first < expert"),
        "later passes start again": ("place += tl.sum(is_own.to(tl.int32), 0)", "place += tl.sum(is_own.to(tl.int32), 0) * (first == 0)"),
        "last pair lost": ("pairs < num_pairs, other=-1", "pairs < num_pairs - 1, other=-1"),
    },
    ("_expert_matmul_kernel", "experts", FUSED_EXPERTS): {
        "loop stops early": ("range(0, COLUMNS, BLOCK_K)", "range(0, BLOCK_K, BLOCK_K)"),
        "weights 5% off": ("product *= tl.load", "product *= 1.05 * tl.load"),
        "padded rows write": ("product, is_pair[None, :] & is_row[:, None])", "product, is_row[:, None])"),
        "one large tile an expert": ("+ tile_of_expert * BLOCK_M +", "+ tile_of_expert * BLOCK_M * (BLOCK_M < 128) +"),
        "one small tile an expert": ("+ tile_of_expert * BLOCK_M +", "+ tile_of_expert * BLOCK_M * (BLOCK_M > 16) +"),
    },
    ("_widen_kernel", "packed", FUSED_WIDENING): {
        "weights 1% off": ("tl.float16).to(tl.float32)", "tl.float16).to(tl.float32) * 1.01"),
        "padded rows write": ("mask = (rows < num_rows)[:, None] & (places", "mask = (places"),
        "one row's zero points": ("load_groups(zeros + first_groups", "load_groups(zeros + 0 * first_groups"),
        "last row lost": ("mask = (rows < num_rows)[:, None] & (places", "mask = (rows < num_rows - 1)[:, None] & (places"),
    },
    ("_product_kernel", "packed", FUSED_PRODUCTS): {
        "padded tokens write": ("mask = (tokens < num_tokens)[None, :] & (rows", "mask = (rows"),
        "splits overlap": ("stop = (tl.program_id(2) + 1) * blocks // tl.num_programs(2)", "stop = blocks"),
        "bias in every split": ("(rows < num_rows) & (split == 0)", "rows < num_rows"),
        "one large tile of tokens": ("tokens = tl.program_id(0) * BLOCK_M +", "tokens = tl.program_id(0) * BLOCK_M * (BLOCK_M < 128) +"),
    },
    ("_sum_splits_kernel", "packed", FUSED_PRODUCTS): {
        "loop stops early": ("range(0, num_splits, 8)", "range(0, 8, 8)"),
        "padded lanes write": ("total, offsets < numel)", "total)"),
        "sum 5% off": ("total += tl.sum(", "total += 1.05 * tl.sum("),
    },
    ("_round_kernel", "fp8", FP8_PRODUCTS): {
        "another rounding": ("(1 / LARGEST)", "(1.3 / LARGEST)"),
        "columns not laid out": ("x.permute(0, 1, 3, 2).reshape", "x.reshape"),
        "padded tokens write": (".to(tl.float8e4nv), is_token)", ".to(tl.float8e4nv))"),
    },
    ("_fp8_product_kernel", "fp8", FP8_PRODUCTS): {
        "one group's input scales": ("input_scales + group * input_scale_stride", "input_scales"),
        "one row's scales": ("scales += read_rows // block_rows * row_groups", "scales += read_rows * 0"),
        "last group only": ("product += sums", "product = sums"),
    },
    ("_convolution_kernel", "convolution", FUSED_CONVOLUTION): {
        "no history": ("return new + tl.load(history", "return new + 0 * tl.load(history"),
        "state written back to its source": ("tl.load(tile + 3)", "tl.load(tile + 2)"),
        "no activation": ("total *= tl.sigmoid(total)", "total *= 1"),
        "padded tokens write": ("total, mask)", "total, is_channel)"),
    },
    ("_scan_kernel", "scan", FUSED_SCAN): {
        "loop stops early": ("first_token + tl.load(segment + 1))", "first_token + tl.minimum(tl.load(segment + 1), 64))"),
        "decay 5% off": ("state *= tl.exp(", "state *= tl.exp(1.05 * "),
        "state written back to its source": ("(segment + 3) * (HEADS * KEY_DIM * VALUE_DIM), state, mask", "(segment + 2) * (HEADS * KEY_DIM * VALUE_DIM), state, mask"),
        "padded columns write": ("tl.sum(queries * state, 0), is_column)", "tl.sum(queries * state, 0))"),
    },
    ("_chunked_scan_kernel", "scan", CHUNKED_SCAN): {
        "last blocks not joined": ("if 1 << level < SIZE:", "if 2 << level < SIZE:"),
        "state does not decay": ("state * tl.exp(whole))", "state)"),
        "keys not normalized": ("key_stride + key_offsets), is_key, NORMALIZES)", "key_stride + key_offsets), is_key, False)"),
        "padded tokens write": ("results,\n            is_value,", "results,\n            columns < VALUE_DIM,"),
    },
    ("_draw_kernel", "sampling", FUSED_SAMPLING): {
        "temperature 5% off": ("temperature = tl.load(", "temperature = 1.05 * tl.load("),
        "top-p 5% off": ("top_p * tl.sum(mass, 0)", "0.95 * top_p * tl.sum(mass, 0)"),
        "top-k one off": ("top_k.to(tl.float32), False", "top_k.to(tl.float32) + 1, False"),
        "last token lost": ("x = tl.load(row + token_ids, token_ids < VOCABULARY,", "x = tl.load(row + token_ids, token_ids < VOCABULARY - 1,"),
        "NaN passed over": ('tl.where(x != x, float("inf"), x)', "tl.where(x != x, 0.0, x)"),
    },
}  # fmt: skip
MODELS = {
    FUSED_EXPERTS: ("qwen3_moe", {"num_hidden_layers": 1, "hidden_size": 96, "num_experts": 8}),
    EXPANDED_MLA: ("deepseek_v3", {}),
    PAGED_DECODE: ("llama", {"num_hidden_layers": 1, "num_attention_heads": 6, "head_dim": 12}),
    **dict.fromkeys((FUSED_CONVOLUTION, FUSED_SCAN, CHUNKED_SCAN), ("qwen3_5_text", {})),
}


@pytest.fixture
def verdict(tiny, tmp_path):
    def verdict_on(path, family=None):
        sent = []
        trials = TrialRunner(CPU, {path, BUILDS_ON.get(path)}, sent.append)
        if path in (FUSED_WIDENING, FUSED_PRODUCTS, FP8_PRODUCTS):
            enable_packed_paths(packed_model(path), trials, merges=True)
        else:
            family, changes = (family, {}) if family else MODELS.get(path, ("llama", {"num_hidden_layers": 1}))
            local = Local(tiny(family, **changes), fast_paths=False, dtype="bfloat16", scratch_bytes=2**24)
            enable_triton_paths(local.rank, local.calls, trials, longest=256)
        return next(one for one in sent if isinstance(one, FastPathStatus) and one.name == path)

    def packed_model(path):
        """One attention's projections, which have biases, and a number of rows that fills no tile."""
        is_fp8 = path == FP8_PRODUCTS
        source = tiny("qwen2", num_hidden_layers=1, hidden_size=256, head_dim=12, intermediate_size=16)
        model, plan = planned(save_packed(source, tmp_path, "fp8 tensors" if is_fp8 else "awq")[0], dtype="bfloat16")
        plan = replace(plan, precision=replace(plan.precision, quantization=plan.shape.stored_quantization))
        attention = load(model, plan).model.layers[0].self_attn
        del attention.o_proj
        attention.q_proj.bias.normal_()
        attention.k_proj.matrix.scales.mul_(2)
        return attention

    return verdict_on


@pytest.fixture
def few_programs(monkeypatch):
    """ttsem runs a grid's programs one by one. This keeps a step with no split, and two with several."""
    from gpuplan.launcher.engine.kernels import attention, experts

    monkeypatch.setattr(attention, "MIN_PROGRAMS", 12)
    monkeypatch.setattr(experts, "SORT_PAIRS", 256)
    monkeypatch.setattr(attention_trial, "MANY_SEQUENCES", 12)


def plant(kernel, file, right, wrong, folder, monkeypatch):
    module = importlib.import_module(
        f"gpuplan.launcher.engine.{'attention' if file == 'expanding' else 'kernels'}.{file}"
    )
    source = Path(module.__file__).read_text()
    assert source.count(right) == 1
    (folder / "planted.py").write_text(source.replace(right, wrong))
    spec = importlib.util.spec_from_file_location("planted", folder / "planted.py")
    spec.loader.exec_module(planted := importlib.util.module_from_spec(spec))
    monkeypatch.setattr(module, kernel, getattr(planted, kernel))


@pytest.mark.parametrize(
    ("kernel", "file", "path", "right", "wrong"),
    [pytest.param(*key, *edit, id=f"{key[0]}: {bug}") for key, bugs in BUGS.items() for bug, edit in bugs.items()],
)
def test_a_planted_bug_is_rejected(kernel, file, path, right, wrong, verdict, few_programs, tmp_path, monkeypatch):
    plant(kernel, file, right, wrong, tmp_path, monkeypatch)
    status = verdict(path, "gpt_oss" if kernel == "_clamped_swiglu_kernel" else None)
    assert not status.used
    assert status.detail.startswith(("it differs", "StrayWrite")), status.detail  # by the trial, and not by ttsem


@pytest.mark.parametrize(
    ("path", "family"),
    [
        *((path, None) for path in dict.fromkeys(path for _, _, path in BUGS)),
        *((PAGED, family) for family in ("gemma2", "gpt_oss", "bloom", "deepseek_v3", "llama4_text")),
        *((FUSED_LAYERS, family) for family in ("gemma3_text", "gpt_neox", "olmo2", "gpt_oss", "qwen3_5_text")),
        *((FUSED_EXPERTS, family) for family in ("gpt_oss", "llama4_text", "nemotron_h")),
        *((path, "nemotron_h") for path in (FUSED_CONVOLUTION, FUSED_SCAN, CHUNKED_SCAN)),
        *((PAGED_DECODE, family) for family in ("gpt_oss", "deepseek_v3")),
    ],
)
def test_the_right_kernel_is_accepted(path, family, verdict, few_programs):
    status = verdict(path, family)
    print(status.detail)  # for `pytest -rP`
    assert status.used, status.detail


def test_at_its_own_sizes_the_attention_trial_gives_every_split_several_blocks(verdict, monkeypatch):
    """The tests above have fewer programs than a card does."""
    from gpuplan.launcher.engine.kernels import attention

    class Launches:
        def __init__(self):
            self.grids = []

        def __getitem__(self, grid):
            self.grids.append(grid)
            return lambda *_, **__: None

    for name in ("_store_kernel", "_merge_splits_kernel", "_attention_kernel"):
        monkeypatch.setattr(attention, name, launches := Launches())
    assert not verdict(PAGED).used
    assert {splits for _, _, splits in launches.grids} == {1, 3, attention.MAX_SPLITS}
    assert attention_trial.LONG_TOKENS > 2 * 64 * attention.MAX_SPLITS
