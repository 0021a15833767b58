"""`shard`, and reduction in buckets. Most shapes here do not divide by the count of ranks."""

import copy
import datetime
import warnings
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

import stepfn as sf
from optim_support import Several, lbfgs_loop
from ranks import assert_agree, check, main, mine, shared_folder
from stepfn import loop, optim
from stepfn.comm import collectives
from strategies import GRAD_LAYERS, STEP_LAYERS, Net, Stack, loss_fn, poisoned
from support import (
    assert_holds,
    assert_near,
    assert_same,
    dot,
    graphs_compiled,
    if_exhaustive,
    mse,
    plain_loop,
    run,
    running_on,
    t,
    weight,
)
from zoo import ZOO, mlp, pairs, recomputed, reentrant

MODES = ["buckets", "optimizer", "params"]


def reduced(grads, mode, **options):
    """With a bucket for each parameter or block."""
    if mode == "buckets":
        return sf.all_reduce(grads, bucket_mb=1e-6, **options)
    return grads if mode == "alone" else sf.shard(grads, mode, bucket_mb=1e-6, **options)


def stepper(loss_fn, mode, optimizer=None, microbatches=1):
    optimizer = optimizer or optim.chain(
        optim.clip_by_global_norm(0.5), optim.adamw(0.01, eps=1e-3)
    )
    grads = reduced(sf.accumulate(sf.grad(loss_fn), microbatches), mode)
    return sf.skip_nonfinite(sf.optimize(grads, optimizer))


def gathered(tree):
    return pytree.tree_map_only(DTensor, DTensor.full_tensor, tree)


def masked(count):
    x, y = torch.randn(2, count, 4, 3, dtype=torch.float64)
    return {"x": x, "y": y, "mask": torch.arange(4) < torch.randint(1, 5, (count, 1))}


def dealt(batches, rank, size):
    """Unevenly, and at times with nothing for a rank."""
    owners = [torch.randint(size + 1, (len(batch["x"]),)).clamp(max=size - 1) for batch in batches]
    owners[0].clamp_(max=size - 2)
    pairs = zip(batches, owners, strict=True)
    return [{key: value[owner == rank] for key, value in batch.items()} for batch, owner in pairs]


@check
def each_mode_on_each_backend_is_the_plain_loop(rank, size):
    for name in ("eager", "blind", "aot_eager"):
        for mode in MODES:
            model = Net(5, ["layer_norm", "linear"], frozen=True, tied=True).double()
            batches = [masked(7) for _ in range(3)]
            with running_on(name) as backend:
                step = sf.compile(
                    stepper(loss_fn, mode, microbatches=rank + 1), backend, donate=True
                )
                state, history = run(step, step.init(model), dealt(batches, rank, size))
            expected, losses = plain_loop(
                model, loss_fn, batches, lambda p: torch.optim.AdamW(p, 0.01, eps=1e-3), clip=0.5
            )
            assert_near(sf.to_module(state).state_dict(), expected.state_dict())
            assert [m["loss"].item() for m in history] == pytest.approx(losses)
            assert_agree(history)
            loop.check_replicas(state)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def deep(width=4, depth=5):
    return nn.Sequential(*(Block(width) for _ in range(depth)))


def square(model, x):
    return model(x).square().mean()


@check
def a_backward_pass_inside_another_trains_its_layers(rank, size):
    for mode in MODES:
        for again in (recomputed, reentrant):

            def twice(model, x, again=again):
                return again(model[2], model[1](again(model[1], model[0](x)))).square().mean()

            model, batches = deep(depth=3), list(torch.randn(2, 2 * size, 4))
            step = stepper(twice, mode, optim.sgd(0.1), microbatches=2)
            state, _ = run(step, step.init(model), [batch[rank::size] for batch in batches])
            expected, _ = plain_loop(model, twice, batches, lambda p: torch.optim.SGD(p, 0.1))
            assert_near(sf.to_module(state).state_dict(), expected.state_dict())


@check
def a_replaced_sum_is_used_on_all_ranks_if_any_part_is_not_zero(rank, size):
    def push(inner, state, batch):
        grads = inner(state, batch)
        return grads.replace(sums={**grads.sums, "b": (torch.arange(6) == 0) * 1.0 * size})

    grads = sf.wrap(sf.shard(sf.grad(lambda m, x: m["a"].sum()), "params"), push)
    step = sf.optimize(grads, optim.sgd(1.0, weight_decay=0.5))
    state, _ = step(step.init({"a": torch.ones(6), "b": torch.ones(6)}), torch.ones(1))
    assert sf.to_module(state)["b"].tolist() == [-0.5] + [0.5] * 5


@check
def blocks_are_compiled_once(rank, size):
    model, batches = deep(), list(torch.randn(3, 2 * size, 4))
    before = graphs_compiled()
    with running_on("aot_eager") as backend:
        step = sf.compile(stepper(square, "params"), backend, donate=True)
        state, _ = run(step, step.init(model), [batch.chunk(size)[rank] for batch in batches])
    assert graphs_compiled() - before == 3  # the first block, all later ones, and the update
    expected, _ = plain_loop(
        model, square, batches, lambda p: torch.optim.AdamW(p, 0.01, eps=1e-3), clip=0.5
    )
    assert_near(sf.to_module(state).state_dict(), expected.state_dict())


@check
def models_as_people_write_them(rank, size):
    for name, build in ZOO.items():
        model, loss_fn, make_batch = build()
        batches, alone = [make_batch() for _ in range(2)], stepper(loss_fn, "alone")
        expected, _ = run(alone, alone.init(model), batches)
        compiled = name in if_exhaustive(
            "checkpointed", "gradient_penalty", "ignored_head_across_a_break"
        )
        for mode, backend in [(mode, "eager") for mode in MODES] + [
            ("params", "aot_eager")
        ] * compiled:
            with running_on(backend) as backend:
                step = sf.compile(stepper(loss_fn, mode), backend)
                if mode == "params" and name in ("frozen_for_one_term", "frozen_by_assignment"):
                    with pytest.raises(sf.ModelError, match="sets requires_grad"):
                        step(step.init(model), batches[0])
                    continue
                state, _ = run(step, step.init(model), [mine(rank, batch) for batch in batches])
            found = gathered((state.params, state.buffers, state.opt_state))
            wanted = expected.params, expected.buffers, expected.opt_state
            assert_near(found, wanted, msg=lambda text, case=(name, mode): f"{case}: {text}")


def sharpness_aware(inner, state, batch):
    if not state.training:
        return inner(state, batch)
    slope = inner(state, batch).mean()
    reach = 0.1 / (sum(g.square().sum() for g in slope.values()).sqrt() + 1e-12)
    return inner(
        state.replace(params={n: p + reach * slope[n] for n, p in state.params.items()}), batch
    )


@check
def every_combinator_gives_the_single_process_result(rank, size):
    inner = [["precision", "drop_nonfinite", "split_on_oom"], ["wrap", "clip_per_example"], []]
    outer = [["with_totals", "add_noise"], ["sam"], []]
    for before, after in zip(inner, outer, strict=True):
        layers = [name for name in STEP_LAYERS if name != "accumulate_calls" or not after]
        stack = Stack([], layers, "groups", "linear", 0.5, "fp32", 8.0, 2, True, True)

        def build(mode, before=before, after=after, stack=stack):
            grads = sf.grad(loss_fn)
            for name in [*before, "accumulate"]:
                grads = GRAD_LAYERS[name](grads, stack)
            grads = reduced(grads, mode)
            for name in after:
                grads = (
                    sf.wrap(grads, sharpness_aware)
                    if name == "sam"
                    else GRAD_LAYERS[name](grads, stack)
                )
            return stack.around(grads)

        model, batches = (
            Net(5, ["tanh"], frozen=True, tied=True).double(),
            [masked(6) for _ in range(6)],
        )
        batches[2] = poisoned(batches[2], torch.nan)
        expected, wanted = run(build("alone"), build("alone").init(model, seed=0), batches)
        for mode in ("optimizer", "params"):
            step = build(mode)
            state, history = run(step, step.init(model, seed=0), dealt(batches, rank, size))
            assert_near(gathered(state), expected)
            assert_near(history[1], wanted[1], check_dtype=False)
            test = sf.eval_step(step.grads), sf.averaged(state), batches[:2][rank::size]
            result = sf.evaluate(sf.eval_step(sf.grad(loss_fn)), sf.averaged(expected), batches[:2])
            assert sf.evaluate(*test)["loss"] == pytest.approx(result["loss"])


class Adjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, x, *params):
        ctx.block, ctx.x, ctx.params = block, x, params
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.x.detach().requires_grad_()
            return None, *torch.autograd.grad(ctx.block(x), (x, *ctx.params), grad)


@check
def losses_that_handle_the_parameters_themselves(rank, size):
    def adjoint(model, x):
        return (
            model[2:](Adjoint.apply(model[1], model[0](x), *model[1].parameters())).square().mean()
        )

    def decay(model, x):
        skipped = model[1].up.weight
        return square(model, x) + sum(
            p.square().sum() for p in model.parameters() if p is not skipped
        )

    def penalty(model, x):
        loss = square(model, x)
        slopes = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return sf.Loss(loss + sum(slope.square().sum() for slope in slopes), 1)  # no mean

    def late_hook(model, x):
        loss = square(model, x)
        model[0].up.weight.register_hook(lambda grad: grad / grad.norm())
        return loss

    model, x = deep().double(), torch.randn(2, 4).double()
    model[4].up.weight = model[0].up.weight
    for objective in (adjoint, decay, penalty, late_hook):
        expected, losses = plain_loop(model, objective, [x], lambda p: torch.optim.SGD(p, 0.1))
        for mode in MODES:
            step = stepper(objective, mode, optim.sgd(0.1))
            first = step.init(model)
            state, _ = step(copy.deepcopy(first), x)
            assert_near(sf.to_module(state).state_dict(), expected.state_dict())
            if objective is penalty:
                assert sf.evaluate(sf.eval_step(step.grads), first, [x][rank:])[
                    "loss"
                ] == pytest.approx(losses[0])


@check
def ranks_may_take_different_branches(rank, size):
    def loss_fn(model, x):
        return model[int(x[0, 0])](x).square().mean()

    model, parts = deep(), [torch.full((2, 4), float(index)) for index in (3, 0, 1)]
    alone = stepper(loss_fn, "alone")
    expected, _ = alone(alone.init(model, seed=0), sf.Microbatches(parts))
    for mode in MODES:
        step = stepper(loss_fn, mode)
        state, _ = step(step.init(model, seed=0), mine(rank, sf.Microbatches(parts[:2]), parts[2]))
        assert_near(gathered(state), expected)


@check
def on_a_device_adam_moves_what_any_rank_has_used(rank, size):
    """The first rank uses nothing that the second does, and no rank uses the last layer."""

    def branch(model, index):
        return sf.Loss(model[index](torch.ones(2)).sum(), 1)

    model = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
    expected, _ = plain_loop(
        model, lambda m, _: branch(m, 0).total + branch(m, 1).total, [None], torch.optim.AdamW
    )
    for mode in MODES:
        with running_on("blind"):
            step = sf.optimize(reduced(sf.grad(branch), mode), optim.adamw())
            state, _ = step(step.init(model), mine(rank, 0, 1))
        assert_near(sf.to_module(state).state_dict(), expected.state_dict())


@check
def each_rank_holds_its_share_and_few_whole_blocks(rank, size):
    model, alive, most = deep(96, depth=8), weakref.WeakSet(), []

    def note(block, _):
        alive.add(block.up.weight.untyped_storage())
        most.append(len(alive))

    for block in model:
        block.register_forward_pre_hook(note)
    whole = sum(p.nbytes for p in model.parameters())
    for mode, share in (("optimizer", 1 + 2 / size), ("params", 3 / size)):
        step = stepper(square, mode)
        most.clear(), alive.clear()
        state, _ = step(step.init(model), torch.ones(2, 96))
        leaves = pytree.tree_map_only(DTensor, DTensor.to_local, pytree.tree_leaves(state))
        memory = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in leaves}
        assert sum(memory.values()) == pytest.approx(share * whole, rel=0.1)
    assert max(most) == 2


@contextmanager
def noting_gathers(events):
    """Each gather adds the bytes that this rank sends."""
    gather = collectives.gather
    with mock.patch.object(
        collectives, "gather", lambda own, *rest: (events.append(own.nbytes), gather(own, *rest))[1]
    ):
        yield


@check
def the_next_block_travels_while_this_one_computes(rank, size):
    events, model = [], deep(depth=4)
    for block in model:
        block.register_forward_hook(lambda *_: events.append("computed"))
    step = stepper(square, "params")
    state, _ = step(step.init(model), x := torch.randn(2, 4))
    events.clear()
    with noting_gathers(events):
        step(state, x)
    order = "".join("c" if event == "computed" else "g" for event in events)
    assert order.startswith("ggcgcgc"), order
    assert order.count("g") == 4 + 2  # The last two blocks are still held for the backward pass.


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(96), nn.Linear(96, 96)
        self.down = nn.Linear(96, 96)
        nn.init.normal_(self.norm.weight, 1, 0.01)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


@check
def under_autocast_weights_travel_in_half_precision_and_give_the_same_gradient(rank, size):
    model, x = nn.Sequential(*[Wide() for _ in range(4)]), torch.randn(4, 96)
    anchor = model[1].up.weight.detach() + 1e-5  # which is far below what bf16 can tell apart

    def penalised(model, x):
        return square(model, x) + 1e4 * (model[1].up.weight - anchor).square().sum()

    for name, loss in [("eager", square), ("eager", penalised), ("staged", square)]:
        with torch.autocast("cpu", torch.bfloat16):
            expected = torch.autograd.grad(loss(model, x), model.parameters())
        grads, sent = reduced(sf.precision(sf.grad(loss), "bf16"), "params"), []
        with running_on(name) as backend:
            step = sf.compile(sf.optimize(grads, optim.sgd(1.0)), backend, verify=False)
            step(state := step.init(model), x)
            with noting_gathers(sent):
                state, _ = step(state, x)
        pairs = zip(model.parameters(), sf.to_module(state).parameters(), strict=True)
        assert_near([old - new for old, new in pairs], [*expected], rtol=1e-4, atol=1e-6)
        assert (
            sf.compile_report(step).recompilations[1:] == ()
        )  # The first block's input has no grad.
        # Each of a block's four vectors fills a row of 256 fp32 numbers.
        half, whole = [2 * 96 * 96 // size * item + 4 * 1024 for item in (2, 4)]
        assert set(sent) == ({half, whole} if loss is penalised else {half}), sent


class Changing(Wide):
    """For a batch of more than four, it does something else with a layer."""

    def __init__(self, way):
        super().__init__()
        self.way = way

    def forward(self, x):
        if self.way == "reused":
            return x + sum(self.up(x + turn / 99).float() for turn in range(99)) / 99
        if len(x) <= 4:
            return super().forward(x)
        if self.way == "read":
            return x + 1e5 * (self.up.weight - self.up.weight.detach().bfloat16()).square().sum()
        if self.way == "read alone":
            return 2 * self.up.weight[: len(x)]
        with torch.autocast("cpu", enabled=False):
            return x + self.up(x)


@check
def half_precision_gathers_change_nothing_whatever_a_block_comes_to_do(rank, size):
    batches = [torch.randn(count, 96) for count in (4, 4, 6)]
    for way in ("reused", "read", "read alone", "in fp32"):
        name = "eager" if way == "reused" else "staged"
        model, found = nn.Sequential(*[Changing(way) for _ in range(4)]), []
        for mode, own in ("buckets", "eager"), ("params", name):
            step = sf.optimize(reduced(sf.precision(sf.grad(square), "bf16"), mode), optim.sgd(0.1))
            with running_on(own) as backend, warnings.catch_warnings():
                warnings.simplefilter("ignore", sf.StepfnWarning)  # The block runs uncompiled.
                step = sf.compile(step, backend, verify=False)
                state, history = run(step, step.init(model), batches[: 1 if way == "reused" else 3])
            found.append((sf.to_module(state).state_dict(), history[-1]["loss"]))
        assert_near(*found, rtol=1e-5, atol=1e-6)


@check
def a_model_on_the_meta_device_is_made_a_block_at_a_time(rank, size):
    def build():
        with torch.device("meta"):
            return nn.Sequential(
                deep(), nn.BatchNorm1d(4), nn.TransformerEncoderLayer(4, 2, 4, 0.0)
            )

    def halve(module):
        real.append(sum(not p.is_meta for p in module.parameters()))
        if isinstance(module, nn.BatchNorm1d):
            module.weight.mul_(0.5)

    real, states = [], []
    for mode in ("optimizer", "params"):
        grads = sf.grad(lambda m, x: sf.Loss(square(m, x), 1))  # Attention mixes the rows.
        step = sf.optimize(reduced(grads, mode, initialize=halve), optim.sgd(0.1))
        states.append(step.init(build(), seed=rank))
    with mock.patch.object(dist, "is_initialized", return_value=False):
        alone = step.init(build(), seed=0)
    (
        assert_same(gathered(states[1].params), states[0].params),
        assert_holds(alone, sf.to_module(states[1])),
    )
    assert max(real) <= 12 < len(alone.params)
    assert (
        alone.params["1.weight"].tolist() == [0.5] * 4
        and alone.buffers["1.running_var"].tolist() == [1] * 4
    )
    assert 0 < alone.params["0.0.up.weight"].abs().max() <= 0.5
    assert not torch.equal(alone.params["0.0.up.weight"], alone.params["0.1.up.weight"])
    assert step(states[1], torch.randn(3, 4))[1]["applied"]

    adapted = nn.Sequential(build().requires_grad_(False), nn.Linear(4, 1))
    state = step.init(adapted)
    assert_same(gathered(state.params["1.bias"]), adapted[1].bias)
    assert step(state, torch.randn(3, 4))[1]["finite"]

    (model := build()).register_parameter("own", nn.Parameter(torch.empty(2, device="meta")))
    with pytest.raises(sf.ModelError, match=r"'own' is on the meta device.*initialize"):
        step.init(model)


@check
def buckets_leave_during_the_last_backward_pass(rank, size):
    events, model = [], deep()
    model[0].register_forward_hook(
        lambda *io: io[2].register_hook(lambda _: events.append("first block")) and None
    )
    for mode, collective in (("buckets", "all_reduce"), ("optimizer", "isend")):
        real, step = getattr(dist, collective), stepper(square, mode, microbatches=2)

        def spy(*args, real=real, **options):
            events.extend(
                ["sent"]
                * (options.get("async_op") or options.get("group_dst") == (rank + 1) % size)
            )
            return real(*args, **options)

        state = step.init(model)
        events.clear()
        with mock.patch.object(dist, collective, spy):
            step(state, torch.ones(2, 4))
        assert events[:22] == ["first block", *["sent"] * 16, "first block", *["sent"] * 4]


@check
def a_bf16_wire_rounds_the_gradient_only(rank, size):
    builds = [lambda g, mode=mode: reduced(g, mode, wire="bf16") for mode in MODES]
    for build in (*builds, lambda grads: sf.all_reduce(grads, wire="bf16")):
        step = sf.optimize(build(sf.grad(dot)), optim.sgd(1.0))
        state, metrics = step(step.init({**weight(1.0), "v": t(0)}), mine(rank, t(1 + 2**-10)))
        assert (sf.to_module(state)["w"], metrics["loss"]) == (0, 1 + 2**-10)


@check
def faults_on_one_rank(rank, size):
    def loss_fn(model, x):
        hidden = model[:2](x)
        if x[0, 0] == 7 or (x[0, 0] == 8 and len(x) > 1):
            raise torch.OutOfMemoryError
        if x[0, 0] == 9:
            hidden.register_hook(lambda _: 1 / 0)
        return model[2:](hidden).square().mean()

    model = deep()
    for mode in MODES:
        step = sf.compile(stepper(loss_fn, mode), "eager", donate=True)
        state = step.init(model)
        for value, error in ((7, torch.OutOfMemoryError), (9, ZeroDivisionError)):
            with pytest.raises(error if rank == 1 else sf.RankError):
                step(state, torch.full((2, 4), value if rank == 1 else 1.0).float())
        state, metrics = step(state, torch.full((2, 4), torch.nan if rank == 1 else 1.0))
        assert metrics["skipped"]
        assert_same(sf.to_module(state).state_dict(), model.state_dict())
        first = step.init(model)
        with pytest.raises(sf.RankError, match="different steps"):
            step(first if rank else state, None)

        step = sf.optimize(reduced(sf.split_on_oom(sf.grad(loss_fn)), mode), optim.sgd(0.01))
        state, _ = step(step.init(model), mine(rank, torch.ones(2, 4), torch.full((2, 4), 8.0)))
        batch = torch.cat([torch.ones(2, 4), torch.full((2, 4), 8.0)])
        expected, _ = plain_loop(model, square, [batch], lambda p: torch.optim.SGD(p, 0.01))
        assert_near(sf.to_module(state).state_dict(), expected.state_dict())


@check
def a_stalled_rank_is_an_error_within_the_timeout(rank, size):
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    step = sf.optimize(sf.all_reduce(sf.grad(dot), group), optim.sgd())
    state = step.init(weight())
    if rank != 1:  # which waits at the barrier after this check
        with pytest.raises(sf.RankError, match="has not answered"):
            step(state, t(1))


class Shapes(nn.Module):
    """On 3 ranks, tensors are sharded along each dimension, with padding and with empty parts."""

    MATRICES = (4, 7), (6, 2), (5, 9), (2, 2), (1, 1)
    OTHERS = (), (1,), (5,), (3, 2, 4), (2, 4, 6), (4, 2, 1, 1)

    def __init__(self, shapes):
        super().__init__()
        for name, chosen in (("matrices", True), ("others", False)):
            tensors = [torch.randn(s).double() for s in shapes if (len(s) == 2) == chosen]
            self.add_module(name, nn.ParameterList(tensors))


def waves(model, batch):
    """The first parameter is unused unless the batch asks for it."""
    x, with_first = batch
    params = [*model.matrices, *model.others][0 if with_first else 1 :]
    return sum((p.flatten() * x).sin().square().sum(1) for p in params).mean()


def factored_cases():
    """The shapes, our optimizer, its twin in torch, and the norm to clip to."""
    every, clip = Shapes.MATRICES + Shapes.OTHERS, optim.clip_by_global_norm(0.5)
    options = {"lr": 0.1, "weight_decay": 0.1}

    def both(params):
        matrices, others = ([p for p in params if (p.ndim == 2) == is_2d] for is_2d in (1, 0))
        return Several(torch.optim.Muon(matrices, 0.1), torch.optim.Adafactor(others, **options))

    grouped = optim.groups({"matrices.*": optim.muon(0.1)}, optim.adafactor(**options))
    return [
        (Shapes.MATRICES, optim.muon(0.1), lambda p: torch.optim.Muon(p, 0.1), None),
        (every, optim.adafactor(**options), lambda p: torch.optim.Adafactor(p, **options), None),
        (every, optim.chain(clip, grouped), both, 0.5),
    ]


def follows_torch(case, mode, name, rank, size):
    shapes, ours, theirs, clip = case
    model = Shapes(shapes)
    batches = [(torch.randn(size + 1, 1).double(), n == 1) for n in range(4)]
    own = [(x[rank::size], with_first) for x, with_first in batches]
    with running_on(name) as backend:
        step = sf.compile(stepper(waves, mode, ours), backend, donate=True)
        state, _ = run(step, step.init(model, seed=0), own[:2])
        before = gathered((state.clone().params, state.clone().opt_state))
        state, metrics = step(state, (own[0][0] * (torch.nan if rank == 1 else 1), True))
        assert metrics["skipped"]
        assert_same(gathered((state.params, state.opt_state)), before)
        state, _ = run(step, state, own[2:])
    expected, _ = plain_loop(model, waves, batches, theirs, clip=clip)
    assert_near(sf.to_module(state).state_dict(), expected.state_dict(), rtol=1e-9, atol=1e-11)
    loop.check_replicas(state)


@check
def muon_and_adafactor_are_the_plain_loop(rank, size):
    for case in factored_cases():
        for mode, name in (("optimizer", "eager"), ("params", "eager"), ("params", "blind")):
            follows_torch(case, mode, name, rank, size)


@check
def muon_and_adafactor_compile(rank, size):
    shapes, (_, *rest) = [(4, 7), (2, 2), (5,), (2, 4, 6)], factored_cases()[2]
    before = graphs_compiled()
    follows_torch((shapes, *rest), "params", "aot_eager", rank, size)
    assert graphs_compiled() - before == 1  # the update, whole


@check
def muon_and_adafactor_keep_their_state_sharded(rank, size):
    def held(optimizer, **shapes):
        step = stepper(dot, "params", optimizer)
        opt_state = step.init({name: torch.ones(s) for name, s in shapes.items()}).opt_state
        return pytree.tree_map_only(DTensor, lambda x: tuple(x.to_local().shape), opt_state)

    assert held(optim.muon(), w=(6, 5)) == {"momentum_buffer": {"w": (2, 5)}}
    found = held(optim.adafactor(), w=(6, 5), b=(6,), conv=(6, 4, 1, 1))
    assert found["row_var"] == {"w": (2, 1), "b": (2,), "conv": (2, 4, 1, 1)}
    assert found["col_var"] == {"w": (1, 5), "b": (), "conv": (2, 4, 1, 1)}


@check
def muon_and_adafactor_resume_on_other_counts_of_ranks(rank, size):
    from torch.distributed.device_mesh import DeviceMesh

    (shapes, _, _, _), path = factored_cases()[1], shared_folder("factored")
    model, two = Shapes(shapes), DeviceMesh("cpu", [0, 1])
    batches = [(torch.randn(4, 1).double(), True) for _ in range(3)]
    for _, ours, theirs, clip in factored_cases()[1:]:
        expected, _ = plain_loop(model, waves, batches, theirs, clip=clip)
        step = stepper(waves, "params", ours)
        state, _ = run(step, step.init(model), [mine(rank, batch) for batch in batches[:2]])
        sf.save(state, path)
        last, alone = mine(rank, batches[2]), stepper(waves, "alone", ours)
        unbroken = gathered(step(state, last))
        assert_same(gathered(step(sf.load(path, step.init(model)), last)), unbroken)
        assert_same(gathered(step(copy.deepcopy(state), last)), unbroken)
        others = [(alone, batches[2]), (stepper(waves, "optimizer", ours), last)]
        if rank < 2:
            others.append((sf.optimize(sf.shard(sf.grad(waves), "params", two), ours), last))
        for other, batch in others:
            resumed, _ = other(sf.load(path, other.init(model)), batch)
            assert_near(sf.to_module(resumed).state_dict(), expected.state_dict())
        dist.barrier()


@check
def adagrad_takes_an_initial_accumulator(rank, size):
    model, batch = Shapes(Shapes.OTHERS), (torch.randn(2, 1).double(), True)
    step = stepper(waves, "params", optim.adagrad(initial_accumulator_value=0.5))
    state, _ = step(step.init(model), mine(rank, batch))
    expected, _ = plain_loop(
        model, waves, [batch], lambda p: torch.optim.Adagrad(p, initial_accumulator_value=0.5)
    )
    assert_near(sf.to_module(state).state_dict(), expected.state_dict())


@check
def lbfgs_searches_alike_on_uneven_ranks(rank, size):
    options = {"max_iter": 4, "line_search_fn": "strong_wolfe"}
    model, batches = deep(depth=2).double(), list(torch.randn(3, 7, 4).double())
    expected, losses = lbfgs_loop(model, square, batches, **options)
    grads = sf.accumulate(sf.grad(square), rank + 1)
    for summed in (sf.all_reduce(grads), reduced(grads, "buckets")):
        step = sf.skip_nonfinite(sf.optimize(summed, optim.lbfgs(**options)))
        state, metrics = step(step.init(model), batches[0] * (torch.nan if rank == 1 else 1))
        assert metrics["skipped"]
        state, history = run(step, state, [mine(rank, x[:5], x[5:]) for x in batches])
        assert_holds(state, expected)
        assert [m["loss"].item() for m in history] == pytest.approx(losses)
        assert_agree((state, history))


@check
def refusals(rank, size):
    model = mlp()
    nadam = optim.from_torch(torch.optim.NAdam)
    for optimizer in (nadam, optim.groups({"*.weight": optim.muon()}, default=nadam)):
        with pytest.raises(sf.CompositionError, match="whole parameters"):
            stepper(mse, "optimizer", optimizer).init(model)
    with pytest.raises(sf.RankError, match="different models"):
        stepper(square, "params").init(deep(depth=rank + 1))
    state = stepper(mse, "params").init(model)
    for other in (stepper(mse, "optimizer"), stepper(mse, "buckets"), sf.eval_step(sf.grad(mse))):
        with pytest.raises(sf.StateError, match="shard"):
            other(state, pairs())
    with pytest.raises(sf.CheckpointError, match="All must save"):
        sf.save(state, shared_folder("part"), alone=True)

    def writes(model, batch):
        with torch.no_grad():
            model[0].weight.mul_(2)
        return mse(model, batch)

    with pytest.raises(sf.ModelError, match=r"wrote to the parameter '0\.weight'"):
        stepper(writes, "params")(state, pairs())
    with pytest.raises(sf.ModelError, match="wrote to"):
        stepper(lambda m, b: mse(m, b) + m[0].weight.data.clamp_(0).sum(), "params")(state, pairs())
    with pytest.raises(sf.ModelError, match=r"uses torch\.func"):
        stepper(lambda m, b: torch.func.vmap(m)(b[0]).mean(), "params")(state, pairs())
    with pytest.raises(sf.LossError, match="in place"):
        stepper(lambda m, b: m(b[0]).exp().add_(1).mean(), "params")(state, pairs())


@check
def drift_is_found(rank, size):
    state = stepper(mse, "optimizer").init(mlp())
    loop.check_replicas(state)
    params = {**state.params, "2.bias": state.params["2.bias"] + 1e-7 * (rank == 2)}
    with pytest.raises(sf.RankError, match=r"Ranks 0 and 2 have drifted apart in 'params/2\.bias'"):
        loop.check_replicas(state.replace(params=params))


@check
def checkpoints_move_between_counts_of_ranks(rank, size):
    from torch.distributed.device_mesh import DeviceMesh

    def build(mode, mesh=None):
        grads = sf.grad(mse) if mode == "alone" else sf.shard(sf.grad(mse), mode, mesh)
        return sf.ema(
            sf.optimize(grads, optim.groups({"*.bias": optim.sgd(0.1, 0.9)}, optim.adam(0.1))), 0.5
        )

    model, batches, path = (
        mlp(nn.LayerNorm(5)),
        [mine(rank, pairs()) for _ in range(2)],
        shared_folder("moved"),
    )
    step = build("params")
    state, _ = step(step.init(model), batches[0])
    sf.save(state, path)
    assert len(list(path.glob("*.safetensors"))) == size
    assert_same(
        gathered(step(sf.load(path, step.init(model)), batches[1])),
        gathered(step(state, batches[1])),
    )
    whole, two = gathered(state), DeviceMesh("cpu", [0, 1])
    for mode in ("alone", "optimizer"):
        assert_same(gathered(sf.load(path, build(mode).init(model))), whole)
    if rank < 2:
        assert_same(gathered(sf.load(path, build("params", two).init(model))), whole)

    loop.export_weights(state, shared_folder("w.safetensors"))
    dist.barrier()
    assert_same(safetensors.torch.load_file(shared_folder("w.safetensors")), whole.params)
    if rank == 0:
        next(path.glob("*-r1-*")).unlink()
    dist.barrier()
    with pytest.raises(sf.CheckpointError, match=r"-r1-000\.safetensors is missing"):
        sf.load(path, step.init(model))


if __name__ == "__main__":
    warnings.simplefilter("error", sf.StepfnWarning)
    main()
