"""Wherever Ctrl-C arrives, it leaves a state that can be trained on, and nothing else behind."""

import contextvars
import io
import itertools
import multiprocessing
import pdb
import random
import signal
import sys
import threading
import weakref
from contextlib import contextmanager, nullcontext, suppress
from unittest import mock

import pytest
import torch
from torch import nn

import stepfn as sf
from processes import python
from stepfn import loop, optim
from stepfn_backends.inductor import loops
from stepfn_backends.tracing import dynamo
from support import EXHAUSTIVE, assert_same, dot, graphs_compiled, mse, on, run, t, weight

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

    @contextmanager
    def running(seconds):
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            yield
        finally:  # or after a failure it would end pytest itself
            signal.setitimer(signal.ITIMER_PROF, 0)

    before = signal.signal(signal.SIGPROF, signal.default_int_handler)
    yield running
    signal.signal(signal.SIGPROF, before)


@on("eager", "recorded", "aot_eager")
def test_each_interrupt_arrives_and_leaves_a_whole_state(backend, timer):
    plain = sf.ema(sf.make_step(dot, optim.sgd(1.0)), 0.0)
    step, x, chance = sf.compile(plain, backend, donate=True), t(1), random.Random(0)
    state, _ = run(step, step.init(weight()), [x] * 20)
    for _ in range(40):
        with pytest.raises(KeyboardInterrupt), timer(chance.uniform(0.001, 0.01)):
            for _ in range(20_000):
                state, _ = step(state, x)
        assert -state.params["w"] == -state.extras["ema"]["w"] == state.counters.updates
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def call_with_signal(place, number, step, state, batch):
    """Run the signal's handler at that one of the places where Python might: as a function starts,
    or as one of C returns. The result is the name of the function, and any `KeyboardInterrupt`.
    """
    places, found = itertools.count(), [None, None]

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(places) == place:
            sys.setprofile(None)
            found[0] = frame.f_code.co_name
            signal.getsignal(number)(number, frame)

    torch._dynamo.eval_frame.skip_code(profile.__code__)  # but not the handler
    try:
        sys.setprofile(profile)
        _ = step(state, batch)
    except KeyboardInterrupt as error:
        found[1] = error
    finally:
        sys.setprofile(None)
    return found


def surroundings():
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.overrides.has_torch_function((t(0),)),
        torch.get_rng_state().tolist(),
        random.getstate(),
        dict(contextvars.copy_context()),
        signal.getsignal(signal.SIGINT),
    )


def check_each_place(interrupted, step, *, dropout=0.5):
    """After an interrupt, `step` must give what it gives after none."""
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(dropout), nn.Linear(4, 1))
    batch = torch.randn(8, 2), torch.randn(8, 1)
    start, _ = run(step, step.init(model), [batch] * 20)
    run(interrupted, start.clone(), [batch] * 2)
    expected, before = step(start.clone(), batch)[0], surroundings()
    graphs = graphs_compiled()
    for place in itertools.count(0, 1 if EXHAUSTIVE else 7):
        state = start.clone()
        # The error is kept, as a notebook keeps it, with all that its frames have left open.
        where, error = call_with_signal(place, signal.SIGINT, interrupted, state, batch)
        if where is None:
            break
        assert error is not None and surroundings() == before, where
        if state.counters.steps == start.counters.steps:
            state, _ = step(state, batch)
        assert_same(state, expected)
    assert place > 100 and graphs_compiled() == graphs


@pytest.mark.slow
@pytest.mark.parametrize("evaluates", [False, True])
def test_an_interrupt_anywhere_in_an_uncompiled_step_leaves_no_trace(evaluates):
    step = sf.make_step(mse, optim.adamw(0.1), precision="bf16", microbatches=2)
    check_each_place(sf.eval_step(sf.grad(mse)) if evaluates else step, step)


@on("aot_eager", "recorded", seldom=("eager", "staged"))
@pytest.mark.parametrize("donate", [False, True])
def test_an_interrupt_anywhere_in_a_compiled_step_leaves_no_trace(backend, donate):
    step = sf.compile(sf.ema(sf.make_step(mse, optim.sgd(0.1)), 0.5), backend, donate=donate)
    check_each_place(step, step, dropout=0.0)


@on("aot_eager")
def test_dynamo_never_takes_a_handler_for_code_to_compile(backend):
    step = sf.compile(sf.make_step(dot, optim.sgd(1.0)), backend)
    state, _ = run(step, step.init(weight()), [t(1)] * 20)
    graphs = graphs_compiled()
    for place in itertools.count():
        where, error = call_with_signal(place, signal.SIGINT, step, state, t(1))
        if where is None:
            break
        assert error is not None, where
        with pytest.raises(SystemExit), loop.Interrupts():
            call_with_signal(place, signal.SIGTERM, step, state, t(1))
    assert place > 100 and graphs_compiled() == graphs


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(("presses", "finished"), [(1, 1), (2, 0)])
def test_an_interrupt_waits_for_one_microbatch_and_a_second_for_nothing(presses, finished):
    passes, waiting = [], []

    def loss_fn(model, x):
        while waiting:
            waiting.pop()()
        passes.append(None)
        return dot(model, x)

    step = sf.make_step(loss_fn, optim.sgd(1.0), microbatches=4)
    state, _ = step(step.init(weight()), t(1, 2, 3, 4))
    passes.clear()
    waiting += [ctrl_c] * presses
    with pytest.raises(KeyboardInterrupt):
        step(state, t(1, 2, 3, 4))
    assert len(passes) == finished


@on("recorded")
def test_an_interrupt_ends_a_recorded_scan_early(backend):
    step = sf.compile(sf.scan(sf.make_step(dot, optim.sgd(1.0))), backend)
    state, _ = run(step, step.init(weight()), [torch.ones(20, 1)] * 2)
    rows, advance = [], loops.next_packed

    def interrupting(*args):
        rows.append(len(rows) or ctrl_c())
        return advance(*args)

    patch = mock.patch.object(loops, "next_packed", interrupting)
    with patch, pytest.raises(KeyboardInterrupt):
        step(state, torch.ones(20, 1))
    assert len(rows) == 1


@on("aot_eager")
def test_an_interrupt_does_not_wait_for_the_compiler(backend):
    step = sf.compile(sf.make_step(dot, optim.sgd(1.0)), backend, donate=True)
    state, went_on = step.init(weight()), []
    patch = mock.patch.object(dynamo, "compile_graph", lambda *_: went_on.append(ctrl_c()))
    with patch, pytest.raises(KeyboardInterrupt):
        step(state, t(1))
    assert not went_on
    assert step(state, t(1))[0].params["w"] == -1


def test_an_interrupt_outlives_an_error_that_it_has_caused():
    def loss_fn(model, x):
        ctrl_c()
        raise BrokenPipeError  # as from a helper process that the same Ctrl-C has ended

    step = sf.grad(loss_fn)
    with pytest.raises(KeyboardInterrupt):
        step(step.init(weight()), t(1))


def test_a_handler_that_the_loss_installs_stays_and_can_call_the_one_before():
    def loss_fn(model, x):
        found.append(signal.signal(signal.SIGINT, lambda *args: found[0](*args)))
        return dot(model, x)

    step, found = sf.grad(loss_fn), []
    step(step.init(weight()), t(1))
    assert signal.getsignal(signal.SIGINT).__name__ == "<lambda>"
    with pytest.raises(KeyboardInterrupt):
        ctrl_c()


def test_a_step_in_another_thread_never_gets_the_interrupt():
    other, results = sf.make_step(dot, optim.sgd(1.0)), []
    thread = threading.Thread(target=lambda: results.append(other(state, t(1))[0].params["w"]))

    def around(inner, state, batch):
        ctrl_c()
        thread.start()
        thread.join()
        return inner(state, batch)

    state = other.init(weight())
    with pytest.raises(KeyboardInterrupt):
        sf.wrap(other, around)(state, t(1))
    assert results == [-1]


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


@pytest.mark.parametrize("exits", [False, True])
def test_a_handler_of_the_users_never_sees_a_half_written_state(exits):
    def handler(*_):
        saved.append(state.clone())
        if exits:
            raise SystemExit

    plain, saved = sf.make_step(dot, optim.sgd(1.0, momentum=0.5)), []
    step = sf.compile(sf.derive(plain, lambda _: ctrl_c() or {}), "eager", donate=True)
    state = step.init(weight(), seed=0)
    signal.signal(signal.SIGINT, handler)
    with pytest.raises(SystemExit) if exits else nullcontext():
        state, _ = step(state, t(1))
    [copy] = saved
    for one in copy, state:
        assert one.counters.updates == 1 and plain(one, t(1))[0].params["w"] == -2.5


def test_a_second_interrupt_does_not_wait_for_a_donated_update():
    def twice(_):
        ctrl_c()
        went_on.append(1)
        ctrl_c()
        went_on.append(2)
        return {}

    plain, went_on = sf.make_step(dot, optim.sgd(1.0)), []
    step = sf.compile(sf.derive(plain, twice), "eager", donate=True)
    with pytest.raises(KeyboardInterrupt):
        step(step.init(weight()), t(1))
    assert went_on == [1]


def test_a_second_interrupt_does_not_wait_if_the_first_came_before_the_step():
    step, went_on = sf.grad(lambda model, x: went_on.append(ctrl_c()) or dot(model, x)), []
    state = step.init(weight())
    with pytest.raises(KeyboardInterrupt), loop.Interrupts():
        ctrl_c()
        step(state, t(1))
    assert not went_on


def test_an_interrupt_stops_a_donated_step_inside_another():
    def loss_fn(model, x):
        passes.append(len(passes) or ctrl_c())
        return dot(model, x)

    def around(inner, state, batch):
        other(other.init(weight()), batch)
        return inner(state, batch)

    other = sf.compile(sf.make_step(loss_fn, optim.sgd(), microbatches=4), "eager", donate=True)
    step, passes = sf.wrap(sf.make_step(dot, optim.sgd()), around), []
    with pytest.raises(KeyboardInterrupt):
        step(step.init(weight()), t(1, 2, 3, 4))
    assert len(passes) == 1


def test_ctrl_c_at_a_debuggers_prompt_does_not_end_the_run():
    class Keyboard:
        def readline(self):
            if not screen.getvalue().count("KeyboardInterrupt"):
                ctrl_c()
            return "continue\n"

    def loss_fn(model, x):
        pdb.Pdb(stdin=Keyboard(), stdout=screen, nosigint=True, readrc=False).set_trace()
        return dot(model, x)

    step, screen = sf.make_step(loss_fn, optim.sgd(1.0)), io.StringIO()
    with suppress(KeyboardInterrupt):
        screen.write(f"w = {step(step.init(weight()), t(1))[0].params['w']}")
    assert screen.getvalue().count("KeyboardInterrupt") == 1 and "w = -1" in screen.getvalue()


def test_a_process_that_the_loss_forks_can_be_interrupted():
    def wait():
        with suppress(KeyboardInterrupt):
            ctrl_c()
            sys.exit("The interrupt was put off.")

    def loss_fn(model, x):
        child.start()
        return dot(model, x)

    step, child = sf.grad(loss_fn), multiprocessing.get_context("fork").Process(target=wait)
    step(step.init(weight()), t(1))
    child.join()
    assert child.exitcode == 0


def test_freeing_a_state_runs_no_python_that_would_swallow_an_interrupt():
    step, calls = sf.make_step(dot, optim.adam(0.1)), []
    state, _ = step(step.init(weight()), t(1))
    memory = weakref.ref(state.params["w"].untyped_storage())
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    del state
    sys.setprofile(None)
    assert memory() is None and not calls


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
