"""Intercept the functions in which transformers' recurrent layers carry state from token to token.

They have no interface like `AttentionInterface`. But every family's file has the same few functions, and a layer that
is given no cache calls each once, on all of its tokens. Those calls are restated as a `Convolution` or a `Scan`, for
the planner to measure and the engine to run. The rest of the layer is the model's own.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpuplan.planner.model.hf.attention_arguments import UnknownAttention, refuse_arguments

L2_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class Convolution:
    """A causal depthwise convolution. Its state is the last few inputs, and its result is like `inputs`."""

    inputs: Tensor  # [tokens, channels]
    weight: Tensor  # [channels, taps]
    bias: Tensor | None
    activation: str | None = None  # of the result, by transformers' name

    @property
    def state_shape(self) -> tuple[int, ...]:
        channels, taps = self.weight.shape
        return taps - 1, channels


@dataclass(frozen=True, kw_only=True)
class Scan:
    """Linear attention, of which the gated delta rule and Mamba 2 are two cases. Its result is like `value`.

    Each head has a state S of [key_dim, value_dim], and each token does:

        S *= exp(log_decay)
        value = beta * (value - key @ S)    only with `beta`: the delta rule
        S += outer(key, value)
        output = query @ S
    """

    query: Tensor  # [tokens, key heads, key_dim]; neighbouring heads share a key head
    key: Tensor
    value: Tensor  # [tokens, heads, value_dim]
    log_decay: Tensor  # [tokens, heads, 1 or key_dim]
    beta: Tensor | None = None  # [tokens, heads]
    normalizes: bool = False  # each query and key is first given a length of 1
    query_scale: float = 1.0  # and then each query is multiplied by this

    @property
    def state_shape(self) -> tuple[int, ...]:
        _, heads, value_dim = self.value.shape
        return heads, self.key.shape[-1], value_dim

    def plain(self) -> "Scan":
        """The same scan, with its queries and keys normalized and scaled already."""
        query, key = self.query.float(), self.key.float()
        if self.normalizes:
            query, key = _l2_normalized(query), _l2_normalized(key)
        return replace(self, query=query * self.query_scale, key=key, normalizes=False, query_scale=1.0)


RunOp = Callable[[Convolution | Scan], Tensor]

_run_op: ContextVar[RunOp | None] = ContextVar("run_op", default=None)


@contextmanager
def running_ops(run: RunOp) -> Iterator[None]:
    """Within this context, an intercepted model's recurrent layers call `run`. Outside it they are as they were."""
    token = _run_op.set(run)
    try:
        yield
    finally:
        _run_op.reset(token)


def intercept(model: nn.Module) -> None:
    """Wrap the recurrent functions in the model's files. This holds for the whole process."""
    for file in {sys.modules[type(module).__module__] for module in model.modules()}:
        for name, restated in _RESTATED.items():
            own = vars(file).get(name)
            if own is not None and not isinstance(own, functools.partial):
                setattr(file, name, functools.partial(_dispatch, own, restated))


def _dispatch(own: Callable[..., Any], restated: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    run = _run_op.get()
    return own(*args, **kwargs) if run is None else restated(run, *args, **kwargs)


# These three have the arguments and results of transformers' functions, after `run`.


def _causal_conv1d(
    run: RunOp,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **others: Any,
) -> Tensor:
    refuse_arguments("convolution", others, known=())
    if dilation != 1:
        raise UnknownAttention("its convolutions are dilated")
    return run(Convolution(inputs=hidden_states[0].T, weight=weight, bias=bias, activation=activation)).T[None]


def _gated_delta_rule(
    run: RunOp,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **others: Any,
) -> tuple[Tensor, None]:
    refuse_arguments("delta rule", others, known=("chunk_size",))
    scan = Scan(
        query=query[0],
        key=key[0],
        value=value[0],
        log_decay=g[0].reshape(*beta.shape[1:], -1),  # Kimi's has one for each of a key's dimensions
        beta=beta[0],
        normalizes=use_qk_l2norm_in_kernel,
        query_scale=query.shape[-1] ** -0.5,
    )
    return run(scan)[None], None


def _l2_normalized(heads: Tensor) -> Tensor:
    return heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + L2_EPS)


def _mamba2_scan(
    run: RunOp,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    **others: Any,
) -> Tensor:
    refuse_arguments("scan", others, known=("chunk_size",))
    if dt_bias is not None:
        dt = dt + dt_bias.to(dt.dtype)
    if dt_softplus:
        dt = F.softplus(dt)
    step = dt[0, :, :, None].clamp(*dt_limit).float()
    inputs = hidden_states[0]
    output = run(Scan(query=C[0], key=B[0], value=inputs * step, log_decay=A[:, None] * step))
    if D is not None:
        output = output + D[:, None] * inputs
    return output[None]


_RESTATED: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _causal_conv1d,
    "torch_chunk_gated_delta_rule": _gated_delta_rule,
    "chunk_kimi_delta_attention": _gated_delta_rule,
    "mamba2_chunk_scan": _mamba2_scan,
}
