"""What happens around every layer's `__call__`, so that its body can read like its definition."""

from collections.abc import Callable
from typing import Any

import torch

from stepfn.compat import devices, records
from stepfn.core.batch import Batch
from stepfn.core.focus import Focus
from stepfn.core.scope import Call
from stepfn.core.state import TrainState, check_state

Body = Callable[[Any, TrainState, Batch], Any]


def call_layer(
    body: Body, layer: Any, wrt: tuple[str, ...] | None, state: TrainState, batch: Batch
) -> Any:
    check_state(state)
    with devices.trainable_results():
        return _call(body, layer, wrt, state, batch)


def _call(
    body: Body, layer: Any, wrt: tuple[str, ...] | None, state: TrainState, batch: Batch
) -> Any:
    if wrt is not None and wrt != state._skeleton.wrt:
        focus = Focus(state, wrt)
        result = _call(body, layer, wrt, focus.state, batch)
        if isinstance(result, tuple):
            return focus.whole_state(result[0]), result[1]
        return focus.whole_grads(result)
    scope = state._scope
    if scope.from_user is not None or scope.position.next_tags:
        given = _as_the_user_means(state)
        with devices.no_autocast(state.device):
            result = body(layer, given, batch)
        if scope.from_user is not None:
            metrics = result[0]._recall(result[1]) if isinstance(result, tuple) else {}
            scope.from_user.append(Call(layer, batch, metrics))
        scope = scope._replace(position=scope.position._replace(next_tags=()))
        scope = TrainState._scope if scope == TrainState._scope else scope
    else:
        result = body(layer, state, batch)
    if not isinstance(result, tuple):
        return result
    new, metrics = result
    new = new if new._scope is scope else new._in(scope)
    if (
        state._reported and scope is TrainState._scope
    ):  # One record may hold several steps' metrics.
        records.fill(new, _reported={**state._reported, **new._reported})
    return new, metrics


def _as_the_user_means(state: TrainState) -> TrainState:
    """With the tags of `fold_in` in force, and an autocast that a user's layer has entered.

    That autocast is for the loss alone, and must not reach the optimizer.
    """
    scope, kind = state._scope, state.device.type
    entered = scope.from_user is not None and torch.is_autocast_enabled(kind)
    position = scope.position
    return state._within(
        from_user=None,
        autocast=torch.get_autocast_dtype(kind) if entered else scope.autocast,
        position=position._replace(tags=position.tags + position.next_tags, next_tags=()),
    )
