"""Each kernel's warm-up trial, in bfloat16: it accepts the kernel, and rejects copies of it with a planted bug."""
# ruff: noqa: E501

import importlib
import importlib.util
from pathlib import Path

import pytest

from gpuplan.launcher.engine.fast_paths import attention_trial
from gpuplan.launcher.engine.fast_paths.trial_runner import TrialRunner
from gpuplan.launcher.engine.fast_paths.triton_paths import enable_triton_paths, try_fused_widening
from gpuplan.launcher.ipc.messages import FastPathStatus
from gpuplan.planner.fast_paths import FUSED_EXPERTS, FUSED_LAYERS, FUSED_SAMPLING, FUSED_SCAN, FUSED_WIDENING, PAGED
from tests.launcher.engine.kernels.setting import ON_TTSEM
from tests.support.engines import CPU, Local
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
    ("_merge_splits_kernel", "attention", PAGED): {
        "last split lost": ("splits < num_splits, other=float", "splits < num_splits - 1, other=float"),
        "padded splits count": ('splits < num_splits, other=float("-inf"))', "splits < num_splits, other=0.0)"),
        "output 5% off": ("/ tl.sum(weights, 0)", "/ tl.sum(weights, 0) * 1.05"),
    },
    ("_rms_norm_kernel", "pointwise", FUSED_LAYERS): {
        "padded rows write": ("scale[None, :], mask)", "scale[None, :], (columns < WIDTH)[None, :])"),
        "no eps": ("/ WIDTH + eps)", "/ WIDTH)"),
        "scale 5% off": ("x * inverse_rms[:, None]", "1.05 * x * inverse_rms[:, None]"),
        "slice taken as contiguous": ("rows // inner_rows * outer_stride + rows % inner_rows * inner_stride", "rows * WIDTH"),
    },
    ("_rope_kernel", "pointwise", FUSED_LAYERS): {
        "one token's angles": ("sin += token * ROTARY_DIM", "sin += 0"),
        "sine 5% off": ("- second * tl.load(sin + dims, mask)", "- 1.05 * second * tl.load(sin + dims, mask)"),
        "padded lanes write": ("rotated_second, mask)", "rotated_second)"),
    },
    ("_gated_activation_kernel", "pointwise", FUSED_LAYERS): {
        "padded columns write": ("product, mask)", "product)"),
        "output 5% off": ("product = x *", "product = 1.05 * x *"),
        "last columns lost": ("mask = columns < width\n", "mask = columns < width - 8\n"),
    },
    ("_expert_matmul_kernel", "experts", FUSED_EXPERTS): {
        "loop stops early": ("range(0, IN_FEATURES, BLOCK_K)", "range(0, BLOCK_K, BLOCK_K)"),
        "weights 5% off": ("product *= tl.load", "product *= 1.05 * tl.load"),
        "padded rows write": ("product, is_pair[:, None] & is_column[None, :])", "product, is_column[None, :])"),
        "one large tile an expert": ("+ tile_of_expert * BLOCK_M +", "+ tile_of_expert * BLOCK_M * (BLOCK_M < 64) +"),
        "one small tile an expert": ("+ tile_of_expert * BLOCK_M +", "+ tile_of_expert * BLOCK_M * (BLOCK_M > 16) +"),
    },
    ("_widen_kernel", "packed", FUSED_WIDENING): {
        "scales 1% off": ("weights * factors.to(tl.float32)", "weights * factors.to(tl.float32) * 1.01"),
        "padded rows write": ("tile, (rows < ROWS)[:, None] & (columns", "tile, (columns"),
        "nibbles swapped": ("tl.interleave(tile & 15, tile >> 4)", "tl.interleave(tile >> 4, tile & 15)"),
        "last row lost": ("tile, (rows < ROWS)[:, None]", "tile, (rows < ROWS - 1)[:, None]"),
    },
    ("_scan_kernel", "scan", FUSED_SCAN): {
        "loop stops early": ("first_token + tl.load(segment + 1))", "first_token + tl.minimum(tl.load(segment + 1), 64))"),
        "decay 5% off": ("state *= tl.exp(", "state *= tl.exp(1.05 * "),
        "state written back to its source": ("block + tl.load(segment + 3)", "block + tl.load(segment + 2)"),
        "padded columns write": ("tl.sum(queries * state, 0), is_column)", "tl.sum(queries * state, 0))"),
    },
    ("_draw_kernel", "sampling", FUSED_SAMPLING): {
        "temperature 5% off": ("temperature = tl.load(", "temperature = 1.05 * tl.load("),
        "top-p 5% off": ("top_p * tl.sum(mass, 0)", "0.95 * top_p * tl.sum(mass, 0)"),
        "top-k one off": ("top_k.to(tl.float32), False", "top_k.to(tl.float32) + 1, False"),
        "last token lost": ("x = tl.load(row + token_ids, token_ids < VOCABULARY,", "x = tl.load(row + token_ids, token_ids < VOCABULARY - 1,"),
        "NaN passed over": ('tl.where(x != x, float("inf"), x)', "tl.where(x != x, 0.0, x)"),
    },
}  # fmt: skip


@pytest.fixture
def verdict(tiny, tmp_path):
    def verdict_on(path, family=None):
        if path == FUSED_WIDENING:
            packed, _ = save_packed(tiny("llama", num_hidden_layers=1), tmp_path, "awq")
            return try_fused_widening(Local(packed, fast_paths=False, dtype="bfloat16").module)
        models = {
            FUSED_EXPERTS: lambda: tiny("qwen3_moe", num_hidden_layers=1, hidden_size=96, num_experts=8),
            FUSED_SCAN: lambda: tiny("qwen3_5_text"),
        }
        model = tiny(family) if family else models.get(path, lambda: tiny("llama", num_hidden_layers=1))()
        local, sent = Local(model, fast_paths=False, dtype="bfloat16", scratch_bytes=2**24), []
        enable_triton_paths(local.rank, local.calls, TrialRunner(CPU, {path}, sent.append))
        (status,) = (message for message in sent if isinstance(message, FastPathStatus))
        return status

    return verdict_on


@pytest.fixture
def few_programs(monkeypatch):
    """ttsem runs a grid's programs one by one. This keeps a step with no split, and two with several."""
    from gpuplan.launcher.engine.kernels import attention

    monkeypatch.setattr(attention, "MIN_PROGRAMS", 12)
    monkeypatch.setattr(attention_trial, "MANY_SEQUENCES", 12)


def plant(kernel, file, right, wrong, folder, monkeypatch):
    module = importlib.import_module(f"gpuplan.launcher.engine.kernels.{file}")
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
    status = verdict(path)
    assert not status.used
    assert status.detail.startswith(("it differs", "StrayWrite")), status.detail  # by the trial, and not by ttsem


@pytest.mark.parametrize(
    ("path", "family"),
    [
        *((path, None) for path in dict.fromkeys(path for _, _, path in BUGS)),
        *((PAGED, family) for family in ("gemma2", "gpt_oss", "bloom", "deepseek_v3", "llama4_text")),
        *((FUSED_LAYERS, family) for family in ("gemma3_text", "gpt_neox", "olmo2")),
        *((FUSED_EXPERTS, family) for family in ("gpt_oss", "llama4_text", "nemotron_h")),
        (FUSED_SCAN, "nemotron_h"),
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
