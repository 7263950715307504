"""The costs of a model that reads images or sound: so many at a time, each of the size that was traced."""

from dataclasses import replace

from gpuplan.planner.cost.backends.base import Phase, StageRole
from gpuplan.planner.cost.backends.generate import GenerateCosts
from gpuplan.planner.cost.sizing import SIZING, media_pass_items
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.plan import BatchLimits


class MediaCosts(GenerateCosts):
    sizing = SIZING | {"cpu": replace(SIZING["cpu"], slack_bytes=48 * 2**20)}  # for decoding and preprocessing

    def phases(self, device: Device, batch: BatchLimits, role: StageRole) -> list[Phase]:
        media = self.shape.media
        assert media is not None
        items = media_pass_items(device.kind, batch.step_tokens, media.tokens, self.shape.output)
        return [Phase(0, items * media.activation_elements * self.precision.itemsize + self._dequant_bytes(batch))]
