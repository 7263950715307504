"""Which slot of the KV cache holds each position of each running sequence: vLLM's block table, for blocks of 1."""

import numpy as np
import torch
from torch import Tensor

from gpuplan.launcher.engine.forward_batch import ForwardBatch, Segment, StepInputs
from gpuplan.launcher.engine.transfers import upload


class SlotTable:
    """One rank's table of [sequences, positions]. The scheduler assigns its rows, and batches bring its changes.

    Kernels read `tensor`. Backends that gather their keys read the host's copy, through `segments`.
    Beyond a sequence's length, its row holds whatever an earlier sequence left there.
    One more row holds `spare_slot`, which no sequence has. The tokens that pad a CUDA graph's batch go there.
    """

    def __init__(self, num_rows: int, width: int, device: torch.device, spare_slot: int = 0) -> None:
        self._spare_row = num_rows
        self._spare_slot = spare_slot
        self._host = np.zeros((num_rows + 1, width), dtype=np.int32)
        self.tensor = torch.zeros((num_rows + 1, width), dtype=torch.int32, device=device)
        self.tensor[num_rows] = spare_slot

    def padding(self) -> list[int]:
        """`StepInputs` for one token of padding."""
        return [0, 0, self._spare_row, self._spare_slot]

    def update(self, batch: ForwardBatch) -> Tensor:
        """Enter the batch's slots, and return `batch.packed()` on the device."""
        device = self.tensor.device
        if batch.max_seq_len > self._host.shape[1]:
            self._widen(batch.max_seq_len)
        if batch.cached_prefixes:
            self._enter_prefixes(batch)
        packed = batch.packed()
        _, positions, rows, new_slots = packed
        self._host[rows, positions] = new_slots
        uploaded = upload(packed, device)
        inputs = StepInputs(*uploaded.unbind())
        self.tensor.index_put_((inputs.rows, inputs.positions), inputs.new_slots.int())
        return uploaded

    def segments(self, batch: ForwardBatch) -> list[Segment]:
        """The slots of the last batch's sequences, as views that hold until the next update."""
        sequences = zip(batch.rows.tolist(), batch.query_lens.tolist(), batch.seq_lens.tolist(), strict=True)
        return [Segment(query_len, self._host[row, :seq_len]) for row, query_len, seq_len in sequences]

    def _enter_prefixes(self, batch: ForwardBatch) -> None:
        for row, slots in batch.cached_prefixes:
            self._host[row, : len(slots)] = slots
        rows = np.array([prefix.table_row for prefix in batch.cached_prefixes])
        longest = max(len(prefix.slots) for prefix in batch.cached_prefixes)
        device = self.tensor.device
        self.tensor[:, :longest].index_copy_(0, upload(rows, device), upload(self._host[rows, :longest], device))

    def _widen(self, min_width: int) -> None:
        """Make room for a sequence that is longer than the plan's longest, as a server may get. `tensor` moves."""
        width = self._host.shape[1]
        added = max(min_width, 2 * width) - width
        self.tensor = torch.nn.functional.pad(self.tensor, (0, added))
        self._host = np.pad(self._host, ((0, 0), (0, added)))
