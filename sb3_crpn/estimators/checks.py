"""Refusing a network whose second derivative autograd would get wrong."""

from typing import Any

import numpy as np
import torch as th

from sb3_crpn.estimators.derivatives import Graph
from sb3_crpn.policies.actor import Actor
from sb3_crpn.rollouts.batch import Batch

NUDGE = 1e-3
KINKS = 0.1  # the share of a function's slopes that may jump under that nudge


def check_second_derivatives(actor: Actor, batch: Batch) -> None:
    """
    Some operations raise. A custom function may silently drop out, which shows as a break of the identity
    ``sum w_t u_t = g . v``, or lose only its curvature, which shows against a finite difference.
    """
    graph = Graph(actor, Batch(batch.obs, batch.actions, batch.starts, np.cos(np.arange(len(batch)))))
    culprits = sorted({type(node).__name__.removesuffix("Backward") for node in _custom_functions(graph.log_prob)})
    try:
        graph.slopes_and_curvature(graph.gradient.detach())
        if not culprits or (all(_slopes_add_up(graph, index) for index in range(len(actor.sizes))) and _bends(actor, batch)):
            return
        cause = f"the backward pass of {' or '.join(culprits)} is not differentiable"
    except RuntimeError as error:
        cause = "; ".join([str(error), *culprits])
    raise ValueError(
        f"The policy uses an operation with no second derivative: {cause}. Replace it, freeze the layers before it "
        "(requires_grad=False), or train without curvature (hessian=None)."
    )


def _slopes_add_up(graph: Graph, index: int) -> bool:
    """The identity along one parameter tensor, so that a layer with small gradients cannot hide behind the others."""
    pieces = graph.gradient.detach().split(graph.actor.sizes)
    vector = th.cat([piece * (position == index) for position, piece in enumerate(pieces)])
    terms = graph.weights.detach() * graph.slopes_and_curvature(vector)[0]
    return bool(abs(terms.sum() - vector @ vector) <= 1e-3 * terms.abs().sum() + 1e-12 * graph.gradient.square().sum())


def _bends(actor: Actor, batch: Batch) -> bool:
    """Whether each custom function's own slopes change with theta as autograd says that they do."""
    nudge = NUDGE * th.arange(sum(actor.sizes)).square().double().cos().to(actor.vector())
    with actor.moved(nudge):
        after = [slopes.detach() for slopes in _own_slopes(actor, batch)]
    for old, new in zip(_own_slopes(actor, batch), after, strict=True):
        dummy, expected = th.zeros_like(old, requires_grad=True), th.zeros_like(old)
        if (pulled := actor.gradient(old, dummy, create_graph=True)).requires_grad:
            (expected,) = th.autograd.grad(pulled, dummy, nudge, retain_graph=True, materialize_grads=True)
        change = new - old.detach()
        if ((change - expected).abs() > 0.2 * change.abs() + 1e-5 * new.abs().mean()).float().mean() > KINKS:
            return False
    return True


def _own_slopes(actor: Actor, batch: Batch) -> list[th.Tensor]:
    """What each custom backward pass returns for a constant gradient."""

    def constant(gradients: tuple[th.Tensor | None, ...]) -> tuple[th.Tensor | None, ...]:
        return tuple(each if each is None else th.arange(each.numel()).cos().view(each.shape).to(each) for each in gradients)

    log_prob, slopes = actor.log_prob(batch.obs, batch.actions), []
    for node in _custom_functions(log_prob):
        hooks = [node.register_prehook(constant), node.register_hook(lambda found, _: slopes.extend(found))]
        actor.gradient(log_prob, th.ones_like(log_prob), create_graph=True)
        for hook in hooks:
            hook.remove()
    return [each for each in slopes if each is not None]


def _custom_functions(output: th.Tensor) -> list[Any]:
    seen, stack = {}, [output.grad_fn]  # type: ignore[var-annotated]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen[node] = None
            stack += [parent for parent, _ in node.next_functions]
    return [node for node in seen if isinstance(node, th.autograd.function.BackwardCFunction)]
