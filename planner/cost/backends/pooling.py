"""The costs of a model that reads whole texts: padded prefills, and no cache."""

from dataclasses import replace

from gpuplan.planner.cost.backends.base import Phase, StageRole
from gpuplan.planner.cost.backends.generate import GenerateCosts
from gpuplan.planner.cost.sizing import SIZING, encoder_pass_tokens
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.plan import BatchLimits


class PoolingCosts(GenerateCosts):
    # Its passes differ in shape, which leaves holes in the heap. Fitted on `python -m benchmarks.kinds`.
    sizing = SIZING | {"cpu": replace(SIZING["cpu"], slack_share=2.7)}

    def phases(self, device: Device, batch: BatchLimits, role: StageRole) -> list[Phase]:
        pass_tokens = max(encoder_pass_tokens(device.kind, batch.step_tokens), self.workload.longest_prompt_tokens)
        return [Phase(0, self._prefill_bytes(replace(batch, step_tokens=pass_tokens)))]
