"""The costs of a model that reads images or sound: so many at a time, each of the size that was traced."""

from dataclasses import replace

from gpuplan.planner.cost.backends.base import Phase, StageRole
from gpuplan.planner.cost.backends.generate import GenerateCosts
from gpuplan.planner.cost.sizing import SIZING, media_pass_items
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.plan import BatchLimits

CONVOLUTION_WORKSPACE_SHARE = 0.15  # of a raw waveform's activations. A trace does not see it; fitted on wav2vec2


class MediaCosts(GenerateCosts):
    sizing = SIZING | {"cpu": replace(SIZING["cpu"], slack_bytes=48 * 2**20)}  # for decoding and preprocessing

    def phases(self, device: Device, batch: BatchLimits, role: StageRole) -> list[Phase]:
        media = self.shape.media
        assert media is not None
        items = media_pass_items(device.kind, batch.step_tokens, media.tokens, self.shape.output)
        activations = items * media.activation_elements * self.precision.itemsize
        if device.kind == "cuda" and self.shape.output == "ctc":
            activations += int(CONVOLUTION_WORKSPACE_SHARE * activations)
        return [Phase(0, activations + self._dequant_bytes(batch))]
