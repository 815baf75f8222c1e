"""Gradients. Each call's backward pass is the other call, along the same routing.

The calls have been made by the time these functions are applied, since they may be finished later.
"""

from collections.abc import Sequence
from typing import Any

import torch

from pyshmem._base.observers import observed
from pyshmem._base.operands import as_array
from pyshmem.moe._exchange import Exchange, Routing
from pyshmem.moe._rows import Results, Rows, data_type, dense, read_rows


def after_dispatch(
    exchange: Exchange, routing: Routing, sources: Sequence[Any], targets: Sequence[Any]
) -> tuple[Any, ...]:
    """Returns the targets, and an empty tensor for `after_combine`.

    That tensor takes the backward pass through the dispatch on a PE whose outputs do not depend on its batch,
    as when it has no experts. The other PEs wait for it there.
    """
    with torch.enable_grad():
        return tuple(_Dispatch.apply(exchange, routing, tuple(targets), *sources))


def after_combine(
    exchange: Exchange, routing: Routing, outputs: Any, weights: Any, link: Any, result: Any, kept: Any
) -> Any:
    if not (weights is None or torch.is_tensor(weights)):
        weights = torch.from_dlpack(weights.copy())  # Autograd would not notice a change to an array.
    with torch.enable_grad():
        return _Combine.apply(exchange, routing, (result, kept), outputs, weights, link)


def _save(ctx: Any, result: Any, *tensors: Any) -> None:
    """A checkpoint runs again when a saved tensor is first read, and only as far as the last one was saved.

    So each call saves and reads an empty one. Otherwise a PE whose experts save nothing would not join in.
    """
    ctx.save_for_backward(*tensors, result.new_empty(0))


class _Dispatch(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, exchange: Exchange, routing: Routing, targets: tuple[Any, ...], *sources: Any
    ) -> Any:
        ctx.exchange, ctx.routing = exchange, routing
        needed = ctx.needs_input_grad[3:]
        ctx.mark_non_differentiable(
            *(target for target, needs in zip(targets, needed, strict=True) if not needs)
        )
        _save(ctx, targets[0])
        return *targets, torch.empty(0, device=targets[0].device)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        (_,) = ctx.saved_tensors
        pairs = zip(gradients, ctx.needs_input_grad[3:], strict=False)
        return None, None, None, *(_summed(ctx, gradient) if needs else None for gradient, needs in pairs)


def _summed(ctx: Any, gradient: Any) -> Any:
    """Sums each token's rows, which may be of any dtype that has gradients."""
    if gradient.is_complex():
        return torch.view_as_complex(_summed(ctx, torch.view_as_real(gradient.resolve_conj())))
    if not gradient.shape[1:].numel():
        return gradient.new_empty((ctx.routing.tokens, *gradient.shape[1:]))
    wide = gradient.float() if gradient.element_size() == 1 else gradient
    return dispatch_backward(ctx.exchange, ctx.routing, wide).to(gradient.dtype)


class _Combine(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any,
        exchange: Exchange,
        routing: Routing,
        made: tuple[Any, Any],
        outputs: Any,
        weights: Any,
        link: Any,
    ) -> Any:
        result, kept = made
        ctx.exchange, ctx.routing, ctx.rows = exchange, routing, len(outputs)
        _save(ctx, result, weights, kept)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        weights, kept, _ = ctx.saved_tensors
        if weights is None:
            weights = gradient.new_ones((len(gradient), ctx.exchange.shape.top_k), dtype=torch.float32)
        of_outputs, of_weights = combine_backward(
            ctx.exchange, ctx.routing, gradient, weights, kept, ctx.rows
        )
        return None, None, None, of_outputs, None if kept is None else of_weights.to(weights), None


@observed
def dispatch_backward(exchange: Exchange, routing: Routing, gradient: Any) -> Any:
    call = "dispatch_backward"
    exchange.check_usable()
    with exchange.checking(call):
        source = _read_gradient(exchange, gradient)
        data_type(source.dtype)
        target = Results(exchange.device, True).empty((routing.tokens, *source.shape[1:]), source.dtype)
    operands = source.describe() + routing.label
    exchange.start(call, operands, lambda: exchange.gather(routing, source, None, target, None), True)
    return target.array


@observed
def combine_backward(
    exchange: Exchange, routing: Routing, gradient: Any, weights: Any, kept: Any, rows: int
) -> tuple[Any, Any]:
    """Returns the gradients of the outputs, which have `rows`, and of the weights if the rows were `kept`."""
    call, results = "combine_backward", Results(exchange.device, True)
    exchange.check_usable()
    with exchange.checking(call):
        source = _read_gradient(exchange, gradient)
        factors = dense(as_array(weights), exchange.weight_dtype(source.dtype), exchange.device)
        target = results.empty((rows, *source.shape[1:]), source.dtype)
        chosen = None if kept is None else read_rows(kept.contiguous(), "the saved rows", exchange.device)
        products = results.empty(factors.shape, factors.dtype)

    def work() -> None:
        exchange.scatter(routing, source, factors, target)
        if chosen:
            exchange.dots(routing, chosen, source, products)

    exchange.start(call, source.describe() + routing.label, work, True)
    return target.array, products.array


def _read_gradient(exchange: Exchange, gradient: Any) -> Rows:
    # With `once_differentiable`, autograd.grad would silently leave these calls out of a second derivative.
    if torch.is_grad_enabled():
        raise RuntimeError(
            "pyshmem.moe has no second derivatives, so create_graph=True cannot pass through it"
        )
    return read_rows(gradient.resolve_neg(), "the gradient", exchange.device)
