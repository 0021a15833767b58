"""Ctrl-C in a loop that donates its state leaves a state that can be trained on."""

import random
import signal
import sys

import pytest
import torch

import stepfn as sf
from processes import python
from stepfn import optim
from support import assert_same, dot, on, run, t, weight

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="has no timers that signal")


@pytest.fixture(autouse=True)
def _in_the_foreground():
    """A shell has its background jobs ignore Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def timer():
    """That of CPU time, since pytest-timeout has the other."""
    before = signal.signal(signal.SIGPROF, signal.default_int_handler)
    yield lambda seconds: signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, before)


@on("eager", "recorded", "aot_eager")
def test_each_interrupt_arrives_and_leaves_a_whole_state(backend, timer):
    plain = sf.ema(sf.make_step(dot, optim.sgd(1.0)), 0.0)
    step, x, chance = sf.compile(plain, backend, donate=True), t(1), random.Random(0)
    state, _ = run(step, step.init(weight()), [x] * 20)
    for _ in range(40):
        with pytest.raises(KeyboardInterrupt):
            timer(chance.uniform(0.001, 0.01))
            for _ in range(20_000):
                state, _ = step(state, x)
        assert -state.params["w"] == -state.extras["ema"]["w"] == state.counters.updates
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(("when", "updates"), [("before", 0), ("after", 1)])
def test_an_interrupt_waits_only_once_the_update_has_begun(when, updates):
    def interrupt(now):
        if now == when:
            signal.raise_signal(signal.SIGINT)

    def loss_fn(model, x):
        interrupt("before")
        return dot(model, x)

    plain = sf.derive(sf.make_step(loss_fn, optim.sgd(1.0)), lambda _: interrupt("after") or {})
    step = sf.compile(plain, "eager", donate=True)
    state = step.init(weight(), seed=0)
    with pytest.raises(KeyboardInterrupt):
        step(state, t(1))
    when = None
    assert_same(state, run(plain, plain.init(weight(), seed=0), [t(1)] * updates)[0])


def test_a_result_that_is_thrown_away_still_consumes_the_state():
    step = sf.compile(sf.make_step(torch.mul, optim.sgd(1.0)), "eager", donate=True)
    states = [step.init(torch.zeros(())) for _ in range(3)]
    step(states[0], torch.ones(()))
    step(states[1], torch.ones(()))[1]["loss"].item()
    for state in states[2], step.init(torch.zeros(())):
        _ = step(state, torch.ones(()))
    for state in states:
        with pytest.raises(sf.DonatedStateError):
            step(state, torch.ones(()))


AT_EXIT = """
import sys, torch, stepfn as sf
sys.unraisablehook = lambda error, say=print: say(error.exc_value, flush=True)
step = sf.compile(sf.make_step(torch.mul, sf.optim.sgd()), "eager", donate=True)
state, _ = step(step.init(torch.ones(())), torch.ones(()))
sys.kept = list(sys.modules.values())  # Python then empties them, and frees the state late.
"""


@pytest.mark.slow
def test_a_donated_state_that_lives_until_the_exit_ends_in_silence():
    assert python("-c", AT_EXIT) == ""
