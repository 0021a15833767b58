"""What happens around every layer's `__call__`, so that its body can read like its definition."""

from collections.abc import Callable
from typing import Any

import torch

from stepfn.compat import devices
from stepfn.core.batch import Batch
from stepfn.core.focus import Focus
from stepfn.core.scope import Call
from stepfn.core.state import TrainState, check_state

Body = Callable[[Any, TrainState, Batch], Any]


def call_layer(
    body: Body, layer: Any, wrt: tuple[str, ...] | None, state: TrainState, batch: Batch
) -> Any:
    check_state(state)
    if not (compiling := torch.compiler.is_compiling()) and torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():  # or the result could not be trained on
            return call_layer(body, layer, wrt, state, batch)
    if wrt is not None and wrt != state.skeleton.wrt:
        focus = Focus(state, wrt)
        result = call_layer(body, layer, wrt, focus.state, batch)
        if isinstance(result, tuple):
            return focus.whole_state(result[0]), result[1]
        return focus.whole_grads(result)
    scope = state.scope
    if scope.from_user is not None or scope.position.next_tags:
        given = _as_the_user_means(state)
        with devices.no_autocast(state.device):
            result = body(layer, given, batch)
        if scope.from_user is not None:
            metrics = dict(result[1]) if isinstance(result, tuple) else {}
            scope.from_user.append(Call(layer, batch, metrics))
        scope = state.at(next_tags=()).scope
    else:
        result = body(layer, state, batch)
    if not isinstance(result, tuple):
        return result
    new, metrics = result
    if compiling or new.scope is not scope:
        new = new.evolve(scope=scope)
    if not compiling:
        object.__setattr__(new, "reported", dict(metrics))
    return new, metrics


def _as_the_user_means(state: TrainState) -> TrainState:
    """With the tags of `fold_in` in force, and an autocast that a user's layer has entered.

    That autocast is for the loss alone, and must not reach the optimizer.
    """
    scope, kind = state.scope, state.device.type
    entered = scope.from_user is not None and torch.is_autocast_enabled(kind)
    position = scope.position
    return state.within(
        from_user=None,
        autocast=torch.get_autocast_dtype(kind) if entered else scope.autocast,
        position=position._replace(tags=position.tags + position.next_tags, next_tags=()),
    )
