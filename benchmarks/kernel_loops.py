"""Count the instructions, barriers and bytes of each product kernel's main loop, as it is compiled for a card.

python -m benchmarks.kernel_loops [CARD ...]

It runs on the CUDA stand-in, with a CUDA build of torch. These are counts, and no speed.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.measure import table
from tests.support import nullcuda

HEADER = ("kernel", "format", "tile", "instructions a pass", "barriers", "instructions a weight", "bytes a weight")


def main_loop(sass: str) -> list[str]:
    """The instructions of the longest loop."""
    listing = [(int(address, 16), text) for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)]
    jumps = ((address, re.search(r"BRA.*0x([0-9a-f]+)", text)) for address, text in listing)
    loops = [range(int(jump[1], 16), address + 1) for address, jump in jumps if jump]
    longest = max(loops, key=len)
    return [text for address, text in listing if address in longest]


def rows() -> Iterator[list[object]]:
    from gpuplan.launcher.engine.experts import Experts
    from gpuplan.launcher.engine.kernels import candidates, experts, fp8, packed, scan
    from tests.cuda import kernel_resources as launches

    def counts(kernel) -> tuple[int, int]:
        """Of its newest binary."""
        *_, compiled = kernel.device_caches[0][0].values()
        loop = main_loop(launches.dump(compiled, "-sass"))
        return len(loop), sum("BAR.SYNC" in text for text in loop)

    def row(name: str, format: str, kernel, tile, matrix) -> list[object]:
        instructions, barriers = counts(kernel)
        per_weight = instructions * 32 * tile.warps / (tile.rows * tile.columns)
        is_packed = format != "bfloat16"
        n_bytes = sum(one.nbytes for one in matrix.tensors.values()) / (5120 * 5120) if is_packed else 2
        size = f"{tile.tokens} x {tile.rows} x {tile.columns}"
        return [name, format, size, instructions, barriers, f"{per_weight:.1f}", f"{n_bytes:.2f}"]

    inputs = launches.empty(4, 5120)
    for format in launches.FORMATS:
        matrix = launches.packed_stack(format, 1, 5120, 5120)
        products = [("product", packed.fused_product, packed._product_kernel, candidates.PRODUCTS)]
        if format == "FP8" and launches.CAPABILITY >= (8, 9):
            products.append(("FP8 product", fp8.fp8_product, fp8._fp8_product_kernel, candidates.FP8_PRODUCTS))
        for name, multiply, kernel, schedules in products:
            smallest, *_, largest = launches.first_tiles(schedules)
            for tile in (smallest, largest):
                multiply(inputs, matrix, None, tile, 1)
                yield row(name, format, kernel, tile, matrix)
    for format in ("bfloat16", "MXFP4"):
        stack = (launches.empty if format == "bfloat16" else partial(launches.packed_stack, format))(1, 5120, 5120)
        (smallest, *_), *_, (largest, *_) = candidates.EXPERTS.values()
        for tile in (smallest, largest):
            layer = Experts(up=(stack,), down=stack, activate=lambda inner: inner)
            experts.mixture(inputs, launches.empty(4, 1).long(), launches.empty(4, 1), layer, tile)
            yield row("experts", format, experts._expert_matmul_kernel, tile, stack)
    launches.launch_recurrent(32, 16, 128, 128, is_delta_rule=True)
    yield ["scan", "", "1 token", *counts(scan._scan_kernel), "", ""]
    yield ["chunked scan", "", f"{candidates.CHUNKS[0].tokens} tokens", *counts(scan._chunked_scan_kernel), "", ""]


if __name__ == "__main__":
    if "NULL_MACHINE" in os.environ:
        print(f"\nsm{os.environ['NULL_SM']}\n\n{table(HEADER, list(rows()))}")
    else:
        for card in sys.argv[1:] or ["a6000", "h100"]:
            subprocess.run(
                [sys.executable, "-m", __spec__.name], env=os.environ | nullcuda.environment(card), check=True
            )
