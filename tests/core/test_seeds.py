"""Where a state's seed comes from, and what other threads and processes see of the generators."""

import multiprocessing
import random
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

import stepfn as sf
from stepfn import optim
from stepfn.tensors import prng
from support import assert_same, dot, mse, t, weight
from zoo import mlp, pairs


def test_the_global_generator_decides_unless_a_seed_is_given():
    model, batch, step = mlp(nn.Dropout(0.5)), pairs(), sf.make_step(mse, optim.sgd(0.1))

    def loss(global_seed, **options):
        torch.manual_seed(global_seed)
        return step(step.init(model, **options), batch)[1]["loss"].item()

    assert len({loss(1), loss(2), loss(3)}) == 3 and loss(1) == loss(1)
    assert loss(1, seed=7) == loss(2, seed=7)
    before = torch.get_rng_state()
    step.init(model, seed=7)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_second_run_does_not_have_the_noise_of_the_first():
    grads = sf.add_noise(sf.grad(dot), std=100.0)
    assert len({grads(grads.init(weight()), t(0)).sums["w"].item() for _ in range(3)}) == 3


def test_a_state_can_be_made_under_vmap():
    grads = sf.grad(torch.mul)
    slopes = torch.func.vmap(lambda w: grads(grads.init(w), torch.tensor(3.0)).mean())(t(1, 2))
    assert slopes.tolist() == [3, 3]


def test_evaluation_does_not_draw_the_numbers_of_training():
    grads = sf.grad(lambda model, x: model["w"] * torch.rand(()))
    state = grads.init(weight(1.0))
    assert grads(state, t(1)).total != sf.eval_step(grads)(state, t(1))[1]["loss"]


@contextmanager
def beside(work):
    results, done = [], threading.Event()

    def loop():
        while not done.wait(0.001):
            results.append(work())

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield results
    finally:
        done.set()
        thread.join()


DRAWS = {
    "torch": lambda: torch.rand((), dtype=torch.float64).item(),
    "random": lambda: random.random(),
    "numpy": lambda: np.random.rand(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_thread_that_augments_gets_no_number_twice(name):
    def slow(model, batch):
        time.sleep(0.01)
        return mse(model, batch)

    step, batch = sf.make_step(slow, optim.sgd(0.1)), pairs()
    state = step.init(mlp(nn.Dropout(0.5)))
    with beside(DRAWS[name]) as drawn:
        for _ in range(3):
            state, _ = step(state, batch)
            for _ in range(2):
                sf.evaluate(sf.eval_step(step.grads), state, [batch] * 2)
    assert len(set(drawn)) == len(drawn) > 10


def test_a_thread_that_draws_nothing_leaves_a_step_pure():
    step, batch = sf.make_step(mse, optim.sgd(0.1)), pairs()
    state = step.init(mlp(nn.Dropout(0.5)))
    with beside(time.time):
        assert_same(step(state, batch), step(state, batch))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(torch.version.cuda is not None, reason="this build refuses autograd in a fork")
def test_a_process_that_is_forked_beside_a_step_can_step():
    inside = threading.Event()

    def slow(model, x):
        inside.set()
        time.sleep(0.2)
        return model(x).sum()

    model = nn.Sequential(nn.Linear(1, 1), nn.Dropout(1.0))
    step = sf.make_step(slow, optim.sgd(1.0))
    state = step.init(model)

    def child():
        assert step(state, t(1))[1]["loss"] == 0  # The other thread's eval mode has not stayed.

    thread = threading.Thread(target=sf.eval_step(step.grads), args=(state, t(1)))
    thread.start()
    inside.wait()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    code = process.exitcode
    process.kill(), thread.join()
    assert code == 0


def test_small_seeds_give_numpy_other_numbers():
    def draw(seed):
        with prng.host_generators(seed):
            return np.random.rand()

    assert len({draw(seed) for seed in (0, 1, 2, 0, 1, 2)}) == 3
