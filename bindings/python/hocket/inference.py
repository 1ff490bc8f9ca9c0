"""The fused norm, with the arguments that vLLM and SGLang pass to FlashInfer's."""

from __future__ import annotations

import enum
from typing import Any

from torch import Tensor

from ._errors import UsageError
from .torch import Communicator

__all__ = ["AllReduceFusionPattern", "allreduce_fusion"]


class AllReduceFusionPattern(enum.IntEnum):
    """The patterns that Hocket has, with FlashInfer's names and numbers."""

    kAllReduce = 0
    kARResidualRMSNorm = 1
    kARResidualRMSNormFP8Quant = 2
    kARResidualRMSNormDynamicFP8Quant = 10


def allreduce_fusion(
    input: Tensor,
    workspace: Communicator,
    pattern: int,
    launch_with_pdl: bool = False,
    trigger_completion_at_end: bool = True,
    output: Tensor | None = None,
    residual_out: Tensor | None = None,
    norm_out: Tensor | None = None,
    quant_out: Tensor | None = None,
    scale_out: Tensor | None = None,
    residual_in: Tensor | None = None,
    rms_gamma: Tensor | None = None,
    rms_eps: float = 1e-6,
    scale_factor: Tensor | float | None = None,
    layout_code: int | None = None,
    use_oneshot: bool | None = None,
    fp32_acc: bool = False,
    *,
    weight_bias: float = 0.0,
) -> Tensor:
    """Runs a pattern, and returns its last result. A result that is not given gets a new tensor.

    The communicator takes the place of FlashInfer's workspace. Hocket always adds in f32, and
    chooses the algorithm and the launch itself, so it ignores the arguments that ask for those.
    """
    patterns = AllReduceFusionPattern
    if pattern == patterns.kAllReduce:
        return workspace.run("allreduce", input, output)
    named: dict[str, Any]
    if pattern == patterns.kARResidualRMSNorm:
        collective, named = "allreduce_rmsnorm", {"output": norm_out}
    elif pattern == patterns.kARResidualRMSNormFP8Quant:
        collective = "allreduce_rmsnorm_static_fp8"
        named = {"output": quant_out, "scale": scale_factor}
    elif pattern == patterns.kARResidualRMSNormDynamicFP8Quant:
        collective, named = "allreduce_rmsnorm_fp8", {"output": quant_out, "scale": scale_out}
    else:
        known = ", ".join(f"{it.name} ({it.value})" for it in patterns)
        raise UsageError(f"there is no pattern {pattern}: choose one of {known}")

    # vLLM's first layer has no residual yet, and has the sum written over the input. Only the norm
    # can replace the input in place.
    if residual_out is input:
        input = input.clone()
    named |= {"residual": residual_in, "new_residual": residual_out, "weight": rms_gamma}
    given = {name: value for name, value in named.items() if value is not None}
    result: Tensor = workspace.call(
        collective, input, eps=rms_eps, weight_bias=weight_bias, **given
    )[0]
    return result
