"""Before 2.13, torch's stage expects a gradient for every tensor that it passes on, even a mask or token ids."""

from typing import Any

import torch
from torch.distributed.pipelining import PipelineStage


class MaskPassingStage(PipelineStage):
    """Exchanges gradients for floating tensors alone. Private methods are replaced only in releases that need it."""

    if torch.__version__ < "2.13":

        def _create_grad_send_info(self, args_recv_info: Any) -> list[int | None]:
            return [info.source if info.buffer.is_floating_point() else None for info in args_recv_info]

        def get_bwd_recv_ops(self, bwd_chunk_id: int) -> Any:
            return [op for op in super().get_bwd_recv_ops(bwd_chunk_id) if op.tensor.is_floating_point()]

    if torch.__version__ < "2.12":

        def _prepare_forward_infra(self, *args: Any, **kwargs: Any) -> Any:
            # With `has_backward` set, torch would ask for a gradient of every buffer.
            trains, self.has_backward = self.has_backward, False
            outputs = super()._prepare_forward_infra(*args, **kwargs)
            self.has_backward = trains
            for infos in () if self.is_first else self.args_recv_info.values():
                for buffer in (info.buffer for info in infos if info.buffer is not None):
                    buffer.requires_grad_(trains and buffer.is_floating_point())
            return outputs
