"""Checks that each rank of a real process group runs. `test_ranks.py` starts the processes."""

import signal
import sys
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import stepfn as sf
import test_composed_examples
import test_metrics
import test_terms
from ranks import assert_agree, check, gather, main, mine, shared_folder
from stepfn import optim
from stepfn.checkpoint import files, writer
from stepfn.comm.protocol import MESSAGE_LENGTH
from stepfn.compat.devices import DeviceOps
from stepfn.distributed.buckets import Reducer
from stepfn.loop import _logger, _timer
from strategies import GRAD_LAYERS, STEP_LAYERS, Net, Stack, loss_fn, poisoned
from support import assert_holds, assert_same, dot, mse, plain_loop, run, running_on, t, weight
from zoo import mlp, pairs


@check
def uneven_ranks_are_weighed(rank, size):
    step = sf.make_step(dot, optim.sgd(1.0))
    state, metrics = step(step.init(weight()), mine(rank, t(4), t(0, 0, 0)))
    assert (state.params["w"], metrics["weight"]) == (-1, 4)


@check
def any_split_over_ranks_is_the_single_process_result(rank, size):
    for seed, name in enumerate(["eager"] * 6 + ["blind"] * 3 + ["aot_eager"]):
        torch.manual_seed(seed)
        model, batches, parts = Net(5, ["tanh"], frozen=True, tied=True).double(), [], []
        for _ in range(3):
            x, y = torch.randn(2, 7, 4, 3, dtype=torch.float64)
            batches.append({"x": x, "y": y, "mask": torch.arange(4) < torch.randint(5, (7, 1))})
            owner = torch.randint(size + 2, (7,)).clamp(max=size - 1)
            parts.append({key: value[owner == rank] for key, value in batches[-1].items()})
        with running_on(name) as backend:
            step = sf.make_step(loss_fn, optim.adamw(0.01), microbatches=rank + 1, clip=0.5)
            state, history = run(sf.compile(step, backend, donate=True), step.init(model), parts)
        expected, losses = plain_loop(
            model, loss_fn, batches, lambda p: torch.optim.AdamW(p, 0.01), clip=0.5
        )
        assert_holds(state, expected)
        assert [m["loss"].item() for m in history] == pytest.approx(losses)
        assert_agree((state, history))


@check
def init_gives_every_rank_the_first_ranks_values(rank, size):
    def build(seed):
        torch.manual_seed(seed)
        model = mlp(nn.BatchNorm1d(5))
        model[0].requires_grad_(False), model[1].running_mean.normal_()
        model.register_buffer("mask", torch.rand(9) > 0.5)
        return model

    def anchor(state):
        return state.with_extra("anchor", (state.params, torch.rand(3)))

    grads = sf.all_reduce(sf.wrap(sf.grad(mse), lambda inner, *args: inner(*args), anchor))
    state = grads.init(build(rank), seed=rank)
    assert_holds(state, build(0))
    assert_agree(state)


@check
def a_slot_may_change_only_outside_the_reduction(rank, size):
    def remember(inner, state, x):
        grads = inner(state, x)
        return grads.replace(extras={"last": grads.mean()["w"]})

    def remembering(grads):
        return sf.wrap(grads, remember, lambda state: state.with_extra("last", torch.zeros(())))

    step = sf.optimize(remembering(sf.all_reduce(sf.grad(dot))), optim.sgd(1.0))
    assert step(step.init(weight()), mine(rank, t(4), t(0, 0, 0)))[0].extras["last"] == 1
    step = sf.optimize(sf.all_reduce(remembering(sf.grad(dot))), optim.sgd(1.0))
    with pytest.raises(sf.CompositionError, match="outside all_reduce"):
        step(step.init(weight()), t(1))


@check
def a_predicate_sees_the_metrics_of_all_ranks(rank, size):
    def loss_fn(model, x):
        return sf.Loss(dot(model, x).total, len(x), {"peak": sf.Max(x.max())})

    step = sf.skip_if(sf.make_step(loss_fn, optim.sgd(1.0)), lambda m: m["peak"] > 5)
    state, history = run(step, step.init(weight()), [mine(rank, t(9)), None, mine(rank, t(2))])
    assert state.params["w"] == -2 and [m["skipped"] for m in history] == [True, True, False]


@check
def an_empty_rank_gets_the_same_metrics(rank, size):
    def loss_fn(model, x):
        return sf.Loss(dot(model, x).total, 0.5 * len(x), {"pair": x[:2], f"rank{rank}": 5.0})

    step = sf.make_step(loss_fn, optim.sgd(1.0))
    _, metrics = step(step.init(weight()), mine(rank, None, t(1, 2, 3)))
    assert (metrics["pair"].tolist(), metrics["rank1"], metrics["weight"]) == ([1, 2], 5, 1.5)
    assert_agree(metrics)
    assert step(step.init(weight()), None)[1]["skipped"]


@check
def a_parameter_moves_if_any_rank_used_it(rank, size):
    def loss_fn(model, x):
        return sf.Loss(model["ab"[rank]] * x.sum(), 1)

    step = sf.make_step(loss_fn, optim.sgd(1.0, weight_decay=0.5))
    state = step.init({name: torch.tensor(2.0) for name in "abc"})
    assert step(state, mine(rank, t(2), t(4)))[0].params == {"a": 0, "b": -1, "c": 2}


@check
def buffers_come_from_the_ranks_with_data(rank, size):
    for name in ("eager", "blind"):
        model = nn.BatchNorm1d(1, momentum=1.0)
        model.register_buffer("constant", t(0.1, -torch.inf))
        step = sf.make_step(lambda m, x: m(x[:, None]).mean(), optim.sgd(0.1))
        twice = sf.Microbatches([t(9, 9), t(0, 2)])
        batch = [None, twice, t(3, 7)][-size:][rank]
        with running_on(name):
            state, _ = step(step.init(model), batch)
        expected = {"running_mean": t(3), "running_var": t(5), "constant": model.constant}
        assert_same(state.buffers, {**expected, "num_batches_tracked": torch.tensor(2)})


@check
def a_nan_on_one_rank_is_a_skip_on_all(rank, size):
    step = sf.make_step(dot, optim.adam(0.1), precision="fp16")
    state, metrics = step(step.init(weight()), t(torch.nan if rank == 1 else 1))
    assert metrics["skipped"] and state.params["w"] == 0 and state.scaler.scale == 2**15
    assert_agree(state)


@check
def an_error_on_one_rank_is_an_error_on_all(rank, size):
    def loss_fn(model, x):
        if x[0] < 0:
            raise torch.OutOfMemoryError
        return dot(model, x)

    step = sf.compile(sf.make_step(loss_fn, optim.sgd(1.0)), "eager", donate=True)
    state = step.init(weight())
    with pytest.raises(torch.OutOfMemoryError if rank == 1 else sf.RankError):
        step(state, t(-1 if rank == 1 else 1))
    assert step(state, t(2))[0].params["w"] == -2


@check
def ranks_that_disagree_are_refused(rank, size):
    step = sf.make_step(dot, optim.sgd(1.0))
    with pytest.raises(sf.RankError, match="different models"):
        step.init({"w": torch.zeros(rank + 1)})
    first = step.init(weight())
    second, _ = step(first, t(1))
    with pytest.raises(sf.RankError, match=r"different steps: \[0, 1"):
        step(second if rank else first, t(1))
    with pytest.raises(sf.RankError, match="differentiated"):
        step(first, t(1).requires_grad_())
    with pytest.raises(sf.ModelError, match=r"DistributedDataParallel.*\.module"):
        step.init(nn.parallel.DistributedDataParallel(mlp()))


@check
def dropout_differs_by_rank_step_and_microbatch_and_repeats(rank, size):
    def masks():
        seen = []

        def loss_fn(model, x):
            seen.append(tuple(nn.functional.dropout(torch.ones(64)).tolist()))
            return dot(model, x)

        step = sf.make_step(loss_fn, optim.sgd(1.0), microbatches=2)
        state, _ = run(step, step.init(weight(), seed=0), [t(1, 1)] * 2)
        with sf.seeded(state, "noise"):
            assert_agree(torch.rand(3))
        return seen

    assert masks() == masks()
    assert len({mask for seen in gather(masks()) for mask in seen}) == 4 * size


@check
def the_traffic_does_not_grow_with_microbatches_or_tensors(rank, size):
    def calls(depth, microbatches):
        step = sf.make_step(mse, optim.sgd(0.1), microbatches=microbatches)
        state = step.init(mlp(*(nn.Linear(5, 5) for _ in range(depth))))
        state, _ = step(state, pairs())  # in which the ranks compare their trials
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            step(state, pairs())
        return spy.call_count

    assert calls(1, 1) == calls(1, 6) == calls(20, 1) == 3  # the meeting, scalars, gradients


@check
def evaluation_takes_any_number_of_batches_per_rank(rank, size):
    grads = sf.all_reduce(sf.grad(dot))
    batches = mine(rank, [t(1), t(2), t(3, 4)], [t(5), t(9)]) or []
    result = sf.evaluate(sf.eval_step(grads), grads.init(weight(1.0)), batches)
    assert result == {"loss": 4, "weight": 6}


@check
def a_subgroup_reduces_among_its_own(rank, size):
    members = [size - 2, size - 1]
    group = dist.new_group(members)
    if rank in members:
        step = sf.optimize(sf.all_reduce(sf.grad(dot), group), optim.sgd(1.0))
        # As with NCCL, the ranks meet in a gloo group of their own.
        with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"):
            state, _ = step(step.init(weight(float(rank))), t(2 if rank == size - 1 else 4))
        assert state.params["w"] == members[0] - 3


@check
def a_users_own_compiled_loop(rank, size):
    step = sf.make_step(dot, optim.sgd(1.0))
    loop = torch.compile(lambda s, x: run(step, s, [x, x])[0], fullgraph=True, backend="aot_eager")
    assert loop(step.init(weight()), t(rank)).params["w"] == 1 - size


@check
def terms_are_divided_by_the_counts_of_all_ranks(rank, size):
    batch, bad = test_terms.sentences(), test_terms.sentences((4,))
    bad["x"][0, 0] = torch.nan
    rows = [{key: value[part] for key, value in batch.items()} for part in (slice(2), slice(2, 5))]
    test_terms.check(test_terms.build(microbatches=2), mine(rank, *rows), batch)
    with_bad = mine(rank, rows[0], sf.Microbatches([bad, rows[1]]))
    test_terms.check(test_terms.build(sf.drop_nonfinite), with_bad, batch)


@check
def each_metric_rule_holds_across_ranks(rank, size):
    for name in ("eager", "blind"):
        step, parts = sf.make_step(test_metrics.loss_fn, optim.sgd(0.1)), test_metrics.PARTS
        with running_on(name):
            _, metrics = step(step.init(weight()), mine(rank, sf.Microbatches(parts[:2]), parts[2]))
        assert test_metrics.numbers(metrics, test_metrics.MERGED) == test_metrics.MERGED

    grads = sf.all_reduce(test_metrics.keeping(-1))
    own = mine(rank, [torch.tensor([[1]])], [torch.tensor([[2, 3], [4, 5]]), torch.tensor([[6]])])
    result = sf.evaluate(sf.eval_step(grads), grads.init(weight()), own or [])
    assert result["ids"] == [[1, -1], [2, 3], [4, 5], [6, -1]]

    grads = sf.all_reduce(sf.grad(lambda m, x: sf.Loss(m["w"] * 1, 1, {"max": sf.Max(x)})))
    largest = grads(grads.init(weight()), mine(rank, t(-3, 1), t(-2, torch.nan))).metrics["max"]
    assert largest[0] == -2 and largest[1].isnan()


@check
def running_out_of_memory_on_one_rank(rank, size):
    def loss_fn(model, x):
        if rank == 1 and (len(x) > 1 or x[0] > 50):
            raise torch.OutOfMemoryError
        return dot(model, x)

    grads = sf.all_reduce(sf.split_on_oom(sf.grad(loss_fn), drop=True))
    step = sf.compile(sf.optimize(grads, optim.sgd(1.0)), "eager", donate=True)
    state, metrics = step(step.init(weight()), mine(rank, t(1, 2), t(3, 99, 6)))
    assert (state.params["w"], metrics["oom_dropped"], metrics["weight"]) == (-3, 1, 4)
    assert_agree((state, metrics))


@check
def replicas_stay_equal_under_every_layer(rank, size):
    for whole_step in (["with_totals", "add_noise"], []):
        grad_layers = [n for n in GRAD_LAYERS if n not in ("with_totals", "add_noise")] + whole_step
        step_layers = [name for name in STEP_LAYERS if name != "accumulate_calls" or not whole_step]
        stack = Stack(grad_layers, step_layers, "adamw", "linear", 0.5, "fp32", 8.0, 2, True, True)
        step = stack.build()
        state = step.init(Net(3, ["dropout"], frozen=True, tied=False))
        torch.manual_seed(rank)
        batch = {"x": torch.randn(3, 4, 3), "y": torch.randn(3, 4, 3), "mask": torch.ones(3, 4) > 0}
        data = [batch, poisoned(batch, torch.nan) if rank else batch, mine(rank, batch), batch]
        state, history = run(step, state, data)
        assert state.counters.updates >= 2
        assert_agree((state, history))


@check
def a_stack_of_states_is_reduced_member_by_member(rank, size):
    seen = []

    def loss_fn(model, x):
        return sf.Loss((model["w"] * x).square().sum(), len(x), {"draw": sf.Concat(torch.rand(1))})

    step = sf.make_step(loss_fn, optim.sgd(1.0))
    state = sf.stack([step.init(weight(w)) for w in (1.0, 2.0)])
    for name in ("eager", "aot_eager"):
        with running_on(name) as backend:
            new, metrics = sf.compile(sf.vmap(step), backend)(state, mine(rank, t(1), t(1, 2)))
        assert new.params["w"].tolist() == [-3, -6]
        seen += metrics["draw"].flatten().tolist()
    assert len(set(seen)) == 4


@check
def ranks_that_run_dry_take_part_and_one_logs(rank, size):
    step, records = sf.make_step(dot, optim.sgd(1.0)), []
    data = mine(rank, [t(1), t(2), t(4)], [t(3), t(6)]) or []
    state, history = sf.fit(
        step, step.init(weight()), data, max_epochs=2, log=records.append, progress=False
    )
    assert (state.params["w"], history.updates, history.epochs) == (-20, 6, 2)
    assert history[0]["examples_per_second_overall"] * history[0]["seconds"] == pytest.approx(10)
    assert len(records) == (rank == 0)
    with pytest.raises(sf.BatchError, match="empty"):
        sf.fit(step, state, [], max_epochs=1, progress=False)


def fit(step=None, data=None, **options):
    """Any warning is an error. By default, each update subtracts the mean of the ranks' numbers."""
    step = step or sf.make_step(dot, optim.sgd(1.0))
    with warnings.catch_warnings():
        warnings.simplefilter("error", sf.StepfnWarning)
        data = data or [t(dist.get_rank())] * 4
        return sf.fit(step, step.init(weight()), data, progress=False, **options)


@check
def ranks_may_differ_in_their_hooks(rank, size):
    def note(state, metrics):
        seen.append(int(state.counters.updates))

    seen, every = [], sf.loop.every
    hooks = mine(rank, [every(3, note)], [every("epoch", note), every("validation", note)]) or []
    state, history = fit(max_updates=10, hooks=hooks, validation=sf.loop.Validation([t(rank)], 5))
    assert (state.params["w"], history.stopped) == (-5 * (size - 1), "max_updates")
    assert seen == mine(rank, [3, 6, 9], [4, 5, 8, 10], [])

    _, history = fit(hooks=[every(7, lambda *_: True)] if rank == 1 else [])
    assert (history.updates, history.stopped) == (7, "hook")
    assert fit(max_seconds=0 if rank == 1 else None)[1].stopped == "max_seconds"
    with pytest.raises(sf.RankError, match=r"check_replicas.*after its hooks"):
        fit(max_updates=2, hooks=[sf.loop.check_replicas] if rank == 0 else [])
    with pytest.raises(ZeroDivisionError if rank == 0 else sf.RankError):
        fit(max_updates=2, hooks=[lambda *_: 1 / 0] if rank == 0 else [])


@check
def ranks_that_differ_in_their_settings_are_refused(rank, size):
    for name, options in {
        "max_updates": {"max_updates": 2 + rank},
        "window": {"window": 1 + rank},
        "validation": {"validation": mine(rank, [t(1)])},
        "validation.every": {"validation": sf.loop.Validation([t(1)], 1 + rank)},
        "checkpoint_dir": {"checkpoint_dir": mine(rank, shared_folder("one"))},
        "keep": {"checkpoint_dir": shared_folder("one"), "keep": 1 + rank},
        "the step": {"step": sf.make_step(dot, optim.sgd(1.0 + rank))},
        "the learning rate": {"step": sf.make_step(dot, optim.sgd(lambda n: 1.0 + rank))},
    }.items():
        with pytest.raises(sf.RankError, match=f"differ in {name}:"):
            fit(**{"max_epochs": 1, **options})

    names = set("abcdefgh")  # in an order of each process's own
    optimizer = optim.adamw(lambda n: 0.1, mask=names)
    step = sf.make_step(lambda m, x: m["a"] * x.mean(), optimizer, microbatches=1 + rank)
    step = sf.compile(step, "eager") if rank else step
    state = step.init({name: torch.zeros(()) for name in "abcdefgh"})
    assert_agree(
        sf.fit(step, state, [t(rank)], max_epochs=1, log_every=1 + rank, progress=False)[0]
    )


@check
def data_that_is_not_divided_is_refused(rank, size):
    torch.manual_seed(rank)
    x, step = torch.arange(12.0), sf.make_step(dot, optim.sgd())
    undivided = [[t(1, 2)], DataLoader(x, 4), DataLoader(x, 4, True), DataLoader(Noisy(x), 4, True)]
    undivided += [DataLoader(x, batch_sampler=sf.loop.Sampler(12, 4, rank=0, ranks=size))]
    for data in undivided:
        with pytest.raises(sf.RankError, match="same training data"):
            fit(data=data, max_epochs=1)
        with pytest.raises(sf.RankError, match="same validation data") as caught:
            fit(validation=data, max_epochs=1)
        assert caught.value.history.updates == 0
        with pytest.raises(sf.RankError, match="same batches"):
            sf.evaluate(sf.eval_step(step.grads), step.init(weight()), data)

    own, ones = x[rank::size], torch.ones(12)
    for data in (
        DataLoader(own, 2, True),
        DataLoader(Noisy(own), 2, True),
        DataLoader(Drawn(own), 2),
        [t(1), own[1:]],
        DataLoader(ones, batch_sampler=sf.loop.Sampler(12, 6)),
        DataLoader(ones, 2, sampler=DistributedSampler(ones)),
    ):
        assert fit(data=data, validation=data, max_epochs=1)[1].best["weight"] == 12


class Drawn(TensorDataset):
    def __getitem__(self, index):
        return torch.rand(())


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] + torch.rand(())


@check
def samplers_that_differ_are_refused(rank, size):
    x, step = torch.arange(12.0), sf.make_step(dot, optim.sgd())
    seeded_apart = DataLoader(x, batch_sampler=sf.loop.Sampler(12, 6, seed=rank))
    for data in (seeded_apart, DataLoader(x, sampler=DistributedSampler(x, seed=rank))):
        with pytest.raises(sf.RankError, match="samplers differ"):
            fit(data=data, max_epochs=1)

    looked_at = DataLoader(x, batch_sampler=sf.loop.Sampler(12, 6))
    next(iter(looked_at)) if rank == 0 else None
    for data in (seeded_apart, looked_at):
        with pytest.raises(sf.RankError, match="samplers differ"):
            run(step, step.init(weight()), data)
    seen = []
    counting = sf.make_step(lambda m, x: seen.extend(x.tolist()) or dot(m, x), optim.sgd())
    fit(counting, looked_at, max_epochs=1)
    assert sorted(item for items in gather(seen) for item in items) == x.tolist()


@check
def divided_data_needs_a_reduction(rank, size):
    x, alone = torch.arange(12.0), [dist.new_group([r]) for r in range(size)][rank]
    bare = sf.optimize(sf.grad(dot), optim.sgd(1.0))
    apart = sf.optimize(sf.all_reduce(sf.grad(dot), alone), optim.sgd(1.0))
    with pytest.raises(sf.RankError, match="does not reduce"):
        fit(bare, max_epochs=1)
    for step in (bare, apart):
        with pytest.raises(sf.RankError, match="does not reduce"):
            run(step, step.init(weight()), DataLoader(x, batch_sampler=sf.loop.Sampler(12, 12)))
    whole = DataLoader(x, batch_sampler=sf.loop.Sampler(12, 12, rank=0, ranks=1))
    assert fit(apart, whole, max_epochs=1)[0].params["w"] == -5.5

    def probe(*_):  # a model of this rank's own, in the middle of a divided pass
        assert bare(bare.init(weight()), t(2))[0].params["w"] == -2

    fit(data=DataLoader(x, batch_sampler=sf.loop.Sampler(12, 6)), hooks=probe, max_epochs=2)


@check
def a_finished_run_whose_loss_reads_the_rank_is_the_same_run(rank, size):
    step = sf.make_step(lambda model, x: dot(model, x * rank), optim.sgd(1.0))
    options = {"max_updates": 1, "checkpoint_dir": shared_folder("rank")}
    assert_same(fit(step, **options)[0], fit(step, **options)[0])


@check
def each_rank_exports_to_its_own_path(rank, size):
    sf.loop.export_weights(sf.grad(dot).init(weight(float(rank))), shared_folder(f"{rank}.pt"))
    assert torch.load(shared_folder(f"{rank}.pt"))["w"] == rank


@check
def buffers_that_are_no_statistics_are_the_first_ranks(rank, size):
    def remember(model, x):
        model.queue.copy_(x), model.ids.copy_(2**40 + x.long()), model.half_queue.copy_(x)
        return sf.Loss(model.weight.sum(), 1)

    model = nn.Linear(1, 1)
    for name, dtype in {"queue": None, "ids": torch.int64, "half_queue": torch.bfloat16}.items():
        model.register_buffer(name, torch.zeros(1, dtype=dtype))
    step = sf.make_step(remember, optim.sgd())
    for name in ("eager", "blind"):
        with running_on(name):
            state, _ = step(step.init(model), [None, t(3), t(torch.inf)][-size:][rank])
        assert [x.item() for x in state.buffers.values()] == [3, 2**40 + 3, 3]


@check
def the_first_rank_locks_the_directory_for_all(rank, size):
    def try_to_lock(*_):
        if rank == 1:
            with pytest.raises(sf.CheckpointError, match="is in use"), files.locked(folder):
                pass

    folder = shared_folder("locked")
    options = {"checkpoint_dir": folder, "checkpoint_every": 1, "background": True}
    fit(max_updates=2, hooks=try_to_lock, **options)
    dist.barrier()
    with files.locked(folder) if rank == 1 else nullcontext():  # as another job would
        dist.barrier()
        with pytest.raises(sf.CheckpointError, match="is in use"):
            fit(max_updates=4, **options)
    dist.barrier()
    assert fit(max_updates=4, **options)[0].params["w"] == -2 * (size - 1)


@check
def a_collective_in_the_loss_beside_a_dry_rank_names_the_remedy(rank, size):
    step = sf.make_step(dot, optim.sgd())
    state = step.init(weight())
    if rank == 0:  # One of another size would make gloo abort the process.
        dist.all_reduce(torch.ones(size, MESSAGE_LENGTH, dtype=torch.int64))
    else:
        with pytest.raises(sf.RankError, match="drop_last"):
            step(state, None)


@check
def ranks_that_are_in_different_counts_of_groups_save_in_the_background(rank, size):
    dist.new_group([0])
    state = sf.make_step(dot, optim.sgd()).init(weight(3.0))
    checkpoints = sf.loop.Checkpoints(shared_folder("uneven"), background=True)
    checkpoints.save(state)
    checkpoints.wait()
    assert checkpoints.resume(like=state)[0].params["w"] == 3


@check
def a_resumed_run_keeps_each_ranks_carry_and_place(rank, size):
    def loss_fn(model, batch, context):
        carry = context.carry / 2 + batch[0].sum()
        return sf.Loss(mse(model, batch) * carry.cos(), 1, carry=carry)

    def train(updates, **options):
        torch.manual_seed(0)
        dataset, step = TensorDataset(*pairs(11)), sf.make_step(loss_fn, optim.adam(0.1))
        state = step.init(mlp(nn.Dropout()), carry=torch.zeros(()))
        data = DataLoader(dataset, batch_sampler=sf.loop.Sampler(dataset, 5))
        return sf.fit(step, state, data, max_updates=updates, progress=False, **options)[0]

    for background in (False, True):
        options = {"checkpoint_dir": shared_folder(f"{background}"), "background": background}
        train(4, checkpoint_every=1, **options)
        assert_same(train(8, **options), train(8))


@check
def a_run_goes_on_with_fewer_ranks(rank, size):
    seen, folder = [], shared_folder("fewer")

    def loss_fn(model, x):
        seen.extend(x.tolist())
        return dot(model, x)

    def train(step, sampler, **limit):
        data = DataLoader(range(16), batch_sampler=sampler)
        sf.fit(step, step.init(weight()), data, checkpoint_dir=folder, progress=False, **limit)

    train(sf.make_step(loss_fn, optim.sgd(1.0)), sf.loop.Sampler(16, 4), max_updates=2)
    if rank == 0:
        alone = sf.optimize(sf.grad(loss_fn), optim.sgd(1.0))
        train(alone, sf.loop.Sampler(16, 4, rank=0, ranks=1), max_epochs=1)
    dist.barrier()
    assert sorted(item for items in gather(seen) for item in items) == list(range(16))


@check
def a_signal_or_a_failure_on_one_rank_ends_all(rank, size):
    def data(act):
        own = t(1 + rank - (size - 1) / 2)  # whose mean over the ranks is 1
        yield from [own] * 2
        if rank == 1:
            act()
        yield from [own] * 9

    step, options = sf.make_step(dot, optim.sgd(1.0)), {"max_epochs": 1, "progress": False}
    folder, state = shared_folder("signal"), step.init(weight())
    with pytest.raises(SystemExit):
        batches = data(lambda: signal.raise_signal(signal.SIGTERM))
        sf.fit(step, state, batches, checkpoint_dir=folder, **options)
    assert sf.load(folder / "step-00000003", state).params["w"] == -3
    with pytest.raises(ZeroDivisionError if rank == 1 else sf.RankError):
        sf.fit(step, state, data(lambda: 1 / 0), **options)

    exit_in_a_hook = sf.loop.every(2, lambda *_: sys.exit() if rank == 1 else None)
    for error, batches, hooks in [
        (ZeroDivisionError, data(lambda: 1 / 0), []),
        (SystemExit, data(sys.exit), []),
        (SystemExit, data(int), exit_in_a_hook),
    ]:
        options["checkpoint_dir"] = folder = shared_folder(f"{error.__name__}{bool(hooks)}")
        with pytest.raises(error if rank == 1 else sf.RankError):
            sf.fit(step, state, batches, hooks=hooks, **options)
        assert sf.load(folder / "step-00000002", state).params["w"] == -2
        assert sf.fit(step, state, data(int), **options)[0].params["w"] == -11


@check
def another_count_of_ranks_needs_a_sampler_in_mid_epoch(rank, size):
    alone = [dist.new_group([r]) for r in range(size)][rank]
    step = sf.optimize(sf.all_reduce(sf.grad(dot), alone), optim.sgd(1.0))
    fit(max_updates=2, checkpoint_dir=shared_folder("middle"))
    state, _ = fit(max_epochs=1, checkpoint_dir=shared_folder("end"))
    dist.barrier()
    if rank == 0:
        with pytest.raises(sf.CheckpointError, match=f"count of ranks, from {size} to 1"):
            fit(step, [t(1)], max_epochs=2, checkpoint_dir=shared_folder("middle"))
        resumed, _ = fit(step, [t(1)], max_epochs=2, checkpoint_dir=shared_folder("end"))
        assert resumed.params["w"] == state.params["w"] - 1


@check
def saving_together_apart_and_alone(rank, size):
    step = sf.make_step(dot, optim.sgd(1.0))
    state = step.init(weight(), carry=t(0)).replace(carry=t(rank))
    sf.save(state, shared_folder("together"), info=rank)
    assert sf.load(shared_folder("together"), state).carry == rank
    assert sf.loop.read_info(shared_folder("together")) == rank
    with pytest.warns(sf.StepfnWarning, match="each starts from its first value"):
        assert sf.load(shared_folder("together"), state, alone=True).carry == 0

    sf.save(state, shared_folder(f"own{rank}"))
    assert sf.load(shared_folder(f"own{rank}"), state, alone=True).carry == rank
    with pytest.raises(sf.RankError, match="alone=True"):
        sf.save(state, shared_folder("first")) if rank == 0 else step(state, t(1))

    full = mock.patch.object(writer, "save_file", side_effect=OSError(28, "No space left"))
    with pytest.raises(sf.CheckpointError, match="No space"), full if rank == 1 else nullcontext():
        sf.save(state, shared_folder("together"), info="lost")
    assert sf.loop.read_info(shared_folder("together")) == rank


@check
def records_have_the_peak_memory_of_any_rank(rank, size):
    step, steps = sf.make_step(dot, optim.sgd(1.0)), []
    with (
        mock.patch.object(_logger, "_host_peak", lambda: 2**40 + 100 * rank + len(steps)),
        mock.patch.object(DeviceOps, "peak_bytes", lambda *_: 50 - rank),
    ):
        options = {"hooks": lambda *_: steps.append(1), "log_every": 1, "progress": False}
        _, history = sf.fit(step, step.init(weight()), [t(rank)], max_updates=2, **options)
    for index, record in enumerate(history.records):
        assert record["peak_host_bytes"] == 2**40 + 100 * rank + index
        assert record["peak_host_bytes_any_rank"] == 2**40 + 100 * (size - 1) + index
        assert (record["peak_device_bytes"], record["peak_device_bytes_any_rank"]) == (
            50 - rank,
            50,
        )
    assert len(history.records) == 2


@check
def the_reduce_timer_has_the_sum_of_the_gradients(rank, size):
    """On a clock that moves by 7 while gradients are summed, and by 100 in the loss."""
    now, all_reduce = [0.0], dist.all_reduce

    def summing(tensor, *arguments, **options):
        now[0] += 7 * (tensor.numel() >= 1000)
        return all_reduce(tensor, *arguments, **options)

    def loss_fn(model, x):
        now[0] += 100
        return dot(model, x)

    step = sf.make_step(loss_fn, optim.sgd(1.0))
    state = step.init({"w": torch.zeros(1000)})
    with (
        mock.patch.object(_timer, "time", mock.Mock(perf_counter=lambda: now[0])),
        mock.patch.object(dist, "all_reduce", summing),
    ):
        _, history = sf.fit(step, state, [t(rank)] * 5, max_updates=5, timing=True, progress=False)
    medians = {name: times["median"] for name, times in history.timings.items() if times["median"]}
    assert medians == {"forward": 100, "reduce": 7, "step": 107}
    assert history.timings["reduce"]["count"] == 2 and history[-1]["time/reduce"] == 7


@check
def a_hook_before_validation_on_one_rank_stops_all(rank, size):
    step = sf.make_step(dot, optim.sgd(1.0))
    hooks = [sf.loop.every("before_validation", lambda *_: True)] if rank == 1 else []
    options = {
        "validation": sf.loop.Validation([t(rank)], every=2),
        "hooks": hooks,
        "progress": False,
    }
    _, history = sf.fit(step, step.init(weight()), [t(rank)], max_updates=9, **options)
    assert (history.updates, history.stopped, len(history.validations)) == (2, "hook", 1)


@check
def the_two_towers_example(rank, size):
    test_composed_examples.test_two_towers_learn()
    test_composed_examples.test_two_towers_follow_the_plain_loop(rank, size)


@check
def a_compiled_reduction_overlaps_with_the_backward_pass(rank, size):
    def loss_fn(model, batch):
        aside = model["aside"](batch[0]).mul(0).sqrt()  # whose slope is infinite
        out = model["body"](batch[0])
        return sf.Loss((out - batch[1]).square().sum(), len(out), {"aside": (aside + out).mean()})

    body = nn.Sequential(nn.Linear(4, 400), nn.Linear(400, 400), nn.Linear(400, 400))
    model = nn.ModuleDict({"aside": nn.Linear(4, 2), "body": body.append(nn.Linear(400, 2))})
    batch, order = (torch.randn(2 * size, 4), torch.randn(2 * size, 2)), []
    grads, node = sf.all_reduce(sf.grad(loss_fn), bucket_mb=0.5), BackwardCFunction
    entry = "apply_boxed" if hasattr(node, "apply_boxed") else "apply"

    def noting(function, name):
        return lambda *args, **kwargs: (order.append(name), function(*args, **kwargs))[1]

    with (
        running_on("aot_eager") as backend,
        mock.patch.object(Reducer, "send", noting(Reducer.send, "send")),
        mock.patch.object(node, entry, noting(getattr(node, entry), "backward")),
    ):
        step = sf.compile(sf.optimize(grads, optim.sgd(0.1, weight_decay=0.5)), backend)
        state, _ = step(step.init(model), [x.chunk(size)[rank] for x in batch])
    expected, _ = plain_loop(
        model, loss_fn, [batch], lambda p: torch.optim.SGD(p, 0.1, weight_decay=0.5)
    )
    assert_holds(state, expected)
    assert sf.compile_report(step).fallbacks == (), sf.compile_report(step)
    assert "backward" in order[order.index("send") :], order


if __name__ == "__main__":
    main()
