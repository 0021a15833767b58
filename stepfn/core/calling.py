"""What happens around every layer's `__call__`, so that its body can read like its definition."""

from collections.abc import Callable
from typing import Any

import torch

from stepfn.compat import devices, torch_private
from stepfn.core.batch import Batch
from stepfn.core.focus import Focus
from stepfn.core.grads import Grads
from stepfn.core.scope import Call
from stepfn.core.seeding import borrow_generators
from stepfn.core.state import TrainState, check_state, missing_slot
from stepfn.errors import CompositionError
from stepfn.metrics.merge import attach_rules, recall
from stepfn.metrics.rules import Concat, Max, Mean, Metrics, Sum, as_metric_values
from stepfn.tensors import pytree
from stepfn.tensors.flat import storage
from stepfn.tensors.sharding import full_tensor

Body = Callable[[Any, TrainState, Batch], Any]


def call_layer(
    body: Body, layer: Any, wrt: tuple[str, ...] | None, state: TrainState, batch: Batch
) -> Any:
    if not isinstance(state, TrainState) or state._trained.spent:
        check_state(state)
    if devices.in_inference_mode():
        with devices.trainable_results():
            return call_layer(body, layer, wrt, state, batch)
    if wrt is not None and wrt != state._skeleton.wrt:
        focus = Focus(state, wrt)
        result = call_layer(body, layer, wrt, focus.state, batch)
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
        if scope.from_user is None and scope == TrainState._scope:
            scope = TrainState._scope
    else:
        result = body(layer, state, batch)
    if not isinstance(result, tuple):
        return result
    new, metrics = result
    new = new if new._scope is scope else new._in(scope)
    if scope is TrainState._scope and not torch_private.is_compiling():
        attach_rules(new._reported)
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


InitSlots = Callable[[TrainState], TrainState]


def run_user_code(
    body: Callable[..., Any], layer: Any, state: TrainState, batch: Batch, init_slots: InitSlots
) -> tuple[Any, list[Call]]:
    """The state stays valid, and since the batch may change, its size is counted again."""
    position = state._scope.position._replace(examples=None)
    calls: list[Call] = []
    given = state._within(donate=False, from_user=calls, position=position)
    try:
        with devices.no_autocast(state.device):  # so that one found inside is this layer's own
            return body(layer, given, batch), calls
    except KeyError as error:
        slot = error.args[0] if error.args else None
        if slot not in state._extras and slot in add_slots(init_slots, state, "")._extras:
            raise missing_slot(slot) from error
        raise


def add_slots(init_slots: InitSlots, state: TrainState, who: str) -> TrainState:
    with borrow_generators(state, "init"):
        result = init_slots(state)
    if not isinstance(result, TrainState):
        raise _misreturned(who, result, "a state, as state.with_extra() does")
    return result


def check_slots_are_new(new: TrainState, old: TrainState, who: str) -> None:
    for name, tree in old._extras.items():
        if list(map(id, storage(new._extras.get(name)))) != list(map(id, storage(tree))):
            raise CompositionError(
                f"{who} sets the slot {name!r}, which a combinator inside it already uses.\n"
                "Give each combinator a slot of its own."
            )


def accept_grads(result: object, who: str) -> Grads:
    if not isinstance(result, Grads):
        raise _misreturned(who, result, "Grads, as the gradient function inside does")
    result._check_unedited(who)
    return result._evolve(lent=[], owned=False)  # The user may have kept them.


def accept_step(
    result: object, state: TrainState, calls: list[Call], who: str
) -> tuple[TrainState, Metrics]:
    if not (
        isinstance(result, tuple)
        and len(result) == 2
        and isinstance(result[0], TrainState)
        and isinstance(result[1], dict)
    ):
        raise _misreturned(who, result, "(state, metrics), as the step inside does")
    new: TrainState = result[0]
    metrics = result[1]
    if state._skeleton.is_distributed:  # A DTensor reads as one rank's part.
        metrics = {name: full_tensor(value) for name, value in metrics.items()}
    ruled = {name: x for name, x in metrics.items() if isinstance(x, (Sum, Mean, Max, Concat))}
    values = as_metric_values(ruled, torch.ones_like(state.counters.steps)) if ruled else {}
    return new._report({**recall(metrics, [call.metrics for call in calls]), **values})


def _misreturned(who: str, result: object, wanted: str) -> CompositionError:
    return CompositionError(f"{who} returned {pytree.summary(result)}.\nReturn {wanted}.")
