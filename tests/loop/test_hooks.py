"""What hooks see around a validation."""

import pytest

import stepfn as sf
from stepfn import loop, optim
from support import dot, t, weight


def train(before, updates):
    events, step = [], sf.make_step(dot, optim.sgd(1.0))

    def validate(state):
        events.append("validate")
        return {"loss": 7.0}

    def note(state, metrics):
        events.append((state.params["w"].item(), float(metrics.get("loss", -99))))
        return before

    hooks = [
        loop.every("validation", lambda state, result: events.append(result["loss"])),
        loop.every("before_validation", note),
    ]
    options = {"validation": loop.Validation(validate, every=2), "hooks": hooks, "progress": False}
    _, history = sf.fit(step, step.init(weight()), [t(1)], max_updates=updates, **options)
    return events, history.stopped


@pytest.mark.parametrize(
    ("stops", "updates", "seen", "reason"),
    [
        (False, 3, [(-2, -1), (-3, -2)], "max_updates"),
        (False, 0, [(0, -99)], "max_updates"),
        (True, 9, [(-2, -1)], "hook"),
    ],
)
def test_a_hook_runs_before_each_validation(stops, updates, seen, reason):
    expected = [event for moment in seen for event in (moment, "validate", 7)]
    assert train(stops, updates) == (expected, reason)
