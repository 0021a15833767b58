"""`as_loss` in a plain loop, against the same loss called directly."""

import copy
import gc
import pickle
import weakref
from contextlib import nullcontext

import attrs
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from torch import nn
from torch.utils.checkpoint import checkpoint

import padded
import stepfn as sf
from padded import MASKS, tokens
from stepfn.tensors.flat import Layout
from strategies import batches, models, stacks
from support import assert_near, assert_same, mse, t


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def mean_of(loss):
    return loss.total / loss.weight if isinstance(loss, sf.Loss) else loss


def assert_as_plain(grads, loss_fn, model, batches, **tolerances):
    """Each batch in turn, with an update in between."""
    twin, bridged = copy.deepcopy(model), sf.as_loss(grads)
    for batch in batches:
        loss, metrics = bridged(model, batch)
        expected = mean_of(loss_fn(twin, batch))
        for own, value in (model, loss), (twin, expected):
            own.zero_grad()
            (3 * value).backward()
        assert_near([loss, metrics["loss"]], [expected, expected], **tolerances)
        assert_near(gradients(model), gradients(twin), **tolerances)
        for own in model, twin:
            torch.optim.SGD(own.parameters(), 0.01).step()
        assert_near(model.state_dict(), twin.state_dict(), **tolerances)


def mlp(*middle):
    return nn.Sequential(nn.Linear(3, 8), *middle, nn.Tanh(), nn.Linear(8, 2))


def rows(count=7):
    return torch.randn(count, 3), torch.randn(count, 2)


def halves(loss_fn=mse):
    return sf.as_loss(sf.accumulate(sf.grad(loss_fn), 2))


STACKS = {
    "grad": lambda grads: grads,
    "accumulate": lambda grads: sf.accumulate(grads, 3),
    "trim_padding": lambda grads: sf.trim_padding(grads, MASKS, 20),
    "fuse_head": lambda grads: sf.fuse_head(grads, "head"),
    "both": lambda grads: sf.trim_padding(sf.fuse_head(grads, "head"), MASKS, 20),
    "recovery": lambda grads: sf.accumulate(sf.split_on_oom(sf.drop_nonfinite(grads)), 2),
    "all_reduce": lambda grads: sf.all_reduce(sf.precision(grads, "fp32")),
}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", STACKS)
def test_it_gives_the_plain_gradient(name, tied):
    batches = [tokens(9, 3, 5, 12), tokens(4, 4, 11)]
    grads = STACKS[name](sf.grad(padded.loss_fn))
    assert_as_plain(grads, padded.loss_fn, padded.Model(tied=tied), batches)


@settings(max_examples=25)
@given(
    stack=stacks(policy="fp32", clip=0.5, noisy=False),
    model=models(dropout=False, dtype=torch.float64),
    batch=batches(dtype=torch.float64, may_be_empty=False),
)
def test_any_stack_gives_what_it_gives_on_a_state(stack, model, batch):
    assume(stack.suits(model))
    grads = stack.build().grads
    found = grads(grads.init(model), batch)
    sf.as_loss(grads)(model, batch)[0].backward()
    assert_near(gradients(model), {n: x for n, x in found.mean().items() if found.used[n]})
    assert_near(
        dict(model.named_buffers()), {n: found.buffers[n] for n, _ in model.named_buffers()}
    )


def embed(model, batch):
    return model(batch[0])


def contrast(model, rows):
    return F.cross_entropy(rows @ rows.T, torch.arange(len(rows)))


def test_cached_grad_gives_the_plain_gradient():
    grads = sf.cached_grad(embed, contrast, 3)
    assert_as_plain(grads, lambda m, b: contrast(m, embed(m, b)), mlp(), [rows(), rows()])


def test_cached_grad_repeats_its_dropout_which_follows_the_global_seed():
    model, batch = mlp(nn.Dropout(0.5)), rows()
    loss_fn, losses = sf.as_loss(sf.cached_grad(embed, contrast, 3)), []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        losses.append(loss_fn(model, batch)[0].item())
    assert losses[0] == losses[2] != losses[1]


@pytest.mark.parametrize("parts", [1, 2])
def test_dropout_draws_from_the_global_generator_and_a_trial_does_not(parts):
    model, batch = mlp(nn.Dropout(0.5)), rows(8)
    torch.manual_seed(1)
    loss, _ = sf.as_loss(sf.accumulate(sf.grad(mse), parts))(model, batch)
    after = torch.rand(())
    torch.manual_seed(1)
    assert_near(loss, sum(mse(model, part) for part in sf.split(batch, parts)) / parts)
    assert torch.rand(()) == after


def test_it_adds_to_the_gradient_and_leaves_unused_and_frozen_parameters_alone():
    model = nn.ModuleDict({"a": nn.Linear(1, 1), "b": nn.Linear(1, 1)})
    model.a.bias.requires_grad_(False)
    loss_fn = halves(lambda model, x: model.a(x[:, None]).mean())
    (2 * loss_fn(model, t(1, 2, 6))[0] + loss_fn(model, t(1, 3))[0]).backward()
    assert_near(gradients(model), {"a.weight": t(8)[None]})
    model.a.bias.requires_grad_(True)
    loss_fn(model, t(1, 1))[0].backward()
    assert_near(gradients(model), {"a.weight": t(9)[None], "a.bias": t(1)})


def test_wrt_trains_only_what_matches():
    model, batch = mlp(), rows()
    sf.as_loss(sf.accumulate(sf.grad(mse, wrt="2.*"), 2))(model, batch)[0].backward()
    expected = torch.autograd.grad(mse(model, batch), model[2].parameters())
    assert_near(gradients(model), dict(zip(["2.weight", "2.bias"], expected, strict=True)))


def test_it_follows_new_layers_modes_dtypes_and_hooks():
    model, grads = mlp(nn.Dropout(0.5)).eval(), sf.accumulate(sf.grad(mse), 2)
    assert_as_plain(grads, mse, model, [rows()])
    model[3] = nn.Linear(8, 2)
    model[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    assert_as_plain(grads, mse, model, [rows()])
    assert_as_plain(grads, mse, model.double(), [[x.double() for x in rows()]])


def test_hooks_on_a_parameter_run_once_on_its_whole_gradient():
    model, seen = nn.Linear(1, 1), []
    model.weight.register_hook(lambda gradient: seen.append(gradient.item()) or 10 * gradient)
    model.weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.item()))
    (2 * halves(lambda model, x: model(x[:, None]).mean())(model, t(1, 2, 6))[0]).backward()
    assert seen == [6, 60]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [True, False])
def test_buffers_move_in_place_as_in_a_loop_over_the_parts(mode, training):
    model, batch = mlp(nn.BatchNorm1d(8)).train(training), rows(8)
    twin, mean = copy.deepcopy(model), model[1].running_mean
    with mode():
        loss, _ = halves()(model, batch)
    assert_near(loss, sum(mse(twin, part) for part in sf.split(batch, 2)) / 2)
    assert_near(model.state_dict(), twin.state_dict())
    assert model[1].running_mean is mean and model.training is training
    assert loss.requires_grad is (mode is torch.enable_grad)
    halves()(model, batch)[0].backward()  # Nothing of inference mode is left.


class Stateful(nn.Module):
    """It keeps all that a state could not."""

    def __init__(self):
        super().__init__()
        self.table, self.out = nn.Embedding(9, 4, max_norm=0.5), nn.Linear(4, 1)
        self.rnn = nn.GRU(4, 4, batch_first=True)
        self.penalised, self.calls, self.widths = [self.out.weight], 0, []
        self.register_buffer("ramp", torch.arange(2.0), persistent=False)
        self.register_buffer("ones", torch.ones(1).expand(4))

    def forward(self, ids):
        self.calls += 1
        self.widths.append(width := ids.shape[1])
        if width > len(self.ramp):
            self.ramp = torch.arange(float(width))
        self.out.bias.data = self.out.bias.data.clamp(min=1)
        x = self.rnn(self.table(ids) * self.ones + self.ramp[:width, None])[0]
        return self.out(x).square().mean() + self.penalised[0].square().sum()


def test_a_forward_pass_may_change_the_module_and_a_trial_leaves_no_trace():
    model, batches = Stateful(), [torch.randint(9, (4, width)) for width in (2, 5, 3, 6)]
    grads = sf.accumulate(sf.grad(lambda model, ids: model(ids)), 2)
    assert_as_plain(grads, lambda model, ids: model(ids), model, batches)
    assert model.calls == 8 and model.widths == [2, 2, 5, 5, 3, 3, 6, 6]
    assert_same(model.ramp, torch.arange(6.0))
    assert model.penalised[0] is model.out.weight


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_blocks(reentrant):
    def loss_fn(model, batch):
        hidden = checkpoint(model[1:], model[0](batch[0]), use_reentrant=reentrant)
        return F.mse_loss(hidden, batch[1])

    assert_as_plain(sf.accumulate(sf.grad(loss_fn), 2), loss_fn, mlp(), [rows(), rows()])


def test_a_loss_may_differentiate_by_its_input():
    def loss_fn(model, batch):
        x = batch[0].detach().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    assert_as_plain(sf.accumulate(sf.grad(loss_fn), 2), loss_fn, mlp(), [rows(), rows()])


def test_a_sparse_table_gets_a_sparse_gradient():
    model = nn.Embedding(5, 2, sparse=True)
    halves(lambda model, ids: model(ids).mean())(model, torch.tensor([1, 3, 3, 3]))[0].backward()
    assert_near(model.weight.grad.coalesce().values(), t(0.125, 0.375)[:, None].expand(2, 2))
    torch.optim.SparseAdam(model.parameters()).step()


@pytest.mark.compile
def test_a_compiled_model_or_caller():
    model, batch, loss_fn = mlp(), rows(), halves()
    expected = torch.autograd.grad(mse(model, batch), model.parameters())
    loss_fn(torch.compile(model, backend="eager"), batch)[0].backward()
    torch.compile(lambda: loss_fn(model, batch)[0] * 2, backend="eager")().backward()
    assert_near([p.grad for p in model.parameters()], [3 * x for x in expected])


def test_an_autocast_around_the_call_applies():
    model, batch = mlp(), rows()
    with torch.autocast("cpu", torch.bfloat16):
        (loss, _), expected = sf.as_loss(sf.grad(mse))(model, batch), mse(model, batch)
    loss.backward()
    assert loss == expected != mse(model, batch)
    found = [p.grad for p in model.parameters()]
    assert_near(found, [*torch.autograd.grad(expected, model.parameters())])


def half_precision(where, size, inside=lambda grads: grads):
    """The gradient of `size * mean(w * x)` for x = 1, after the host's scaler."""

    def loss_fn(model, x):
        with torch.autocast("cpu", torch.float16) if where == "inside" else nullcontext():
            return model(x).float().mean() * size

    model, scale = nn.Linear(1, 1), 2.0**16 if size < 1 else 1.0
    grads = sf.accumulate(inside(sf.grad(loss_fn)), 2)
    grads = sf.precision(grads, "fp16") if where == "precision" else grads
    model = model.half() if where == "weights" else model
    with torch.autocast("cpu", torch.float16, enabled=where == "around"):
        loss, _ = sf.as_loss(grads)(model, torch.ones(4, 1, dtype=model.weight.dtype))
    torch.amp.GradScaler("cpu", init_scale=scale).scale(loss).backward()
    return model.weight.grad.item() / scale


@pytest.mark.parametrize("size", [2.0**-28, 2.0**10])
@pytest.mark.parametrize("where", ["around", "inside", "precision", "weights"])
def test_in_fp16_a_gradient_neither_underflows_nor_overflows(where, size):
    assert half_precision(where, size) == size


def test_in_fp16_no_microbatch_is_dropped_for_our_own_scale():
    assert half_precision("around", 2.0**10, sf.drop_nonfinite) == 2.0**10


def test_in_fp16_a_true_overflow_reaches_the_hosts_scaler():
    assert half_precision("around", 2.0**20) == torch.inf


def test_no_parameter_is_copied_and_the_gradient_is_held_once(monkeypatch):
    model, seen = nn.Sequential(nn.Embedding(4096, 64), nn.Linear(64, 2)), set()

    def loss_fn(own, batch):
        seen.add(own[0].weight.data_ptr())
        return mse(own, batch)

    def pack(layout, leaves, device, real=Layout.pack):
        assert all(x is None or x.data_ptr() != model[1].weight.data_ptr() for x in leaves)
        return real(layout, leaves, device)

    monkeypatch.setattr(Layout, "pack", pack)
    halves(loss_fn)(model, (torch.arange(2), torch.ones(2, 2)))[0].backward()
    assert seen == {model[0].weight.data_ptr()}
    assert len({p.grad.untyped_storage().data_ptr() for p in model.parameters()}) == 1


def test_the_loss_is_an_ordinary_tensor():
    model, batch = mlp(), rows()
    loss, _ = halves()(model, batch)
    expected = [*torch.autograd.grad(mse(model, batch), model.parameters())]
    loss /= 2
    assert_near([*torch.autograd.grad(2 * loss, model.parameters(), retain_graph=True)], expected)
    with pytest.raises(sf.LossError, match="second derivative"):
        torch.autograd.grad(loss, model.parameters(), create_graph=True)
    (2 * loss).backward()
    assert_near([p.grad for p in model.parameters()], expected)
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()


def test_metrics_are_merged_and_detached():
    def loss_fn(model, x):
        return sf.Loss(model(x[:, None]).sum(), len(x), {"top": sf.Max(x.max()), "x": x.mean()})

    _, metrics = halves(loss_fn)(nn.Linear(1, 1), t(1, 6, 2))
    assert not metrics.pop("loss").requires_grad
    assert {name: x.item() for name, x in metrics.items()} == {"weight": 3, "top": 6, "x": 3}


def test_a_batch_without_labels_gives_zeros():
    model, batch = padded.Model(), tokens(3, 4)
    loss, _ = halves(padded.loss_fn)(model, {**batch, "labels": torch.full((2, 4), -100)})
    loss.backward()
    assert loss == 0 and all(not p.grad.any() for p in model.parameters())


def test_it_pickles_and_keeps_no_model_alive():
    model, loss_fn = mlp(), halves()
    loss_fn(model, rows())[0].backward()
    assert repr(pickle.loads(pickle.dumps(loss_fn))) == "as_loss(accumulate(grad(mse), 2))"
    alive, weight = weakref.ref(model), weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert alive() is None and weight() is None


def test_after_an_error_the_module_is_as_it_was():
    model = mlp(nn.BatchNorm1d(8))
    before = [*map(id, [*model.parameters(), *model.buffers()])]
    with pytest.raises(ZeroDivisionError):
        halves(lambda model, batch: mse(model, batch) + 1 // 0)(model, rows())
    assert [*map(id, [*model.parameters(), *model.buffers()])] == before


def test_clip_per_example_and_noise():
    model = nn.Linear(1, 1, bias=False)
    clipped = sf.clip_per_example(sf.grad(lambda model, x: model(x[:, None]).mean()), 1.0)
    sf.as_loss(clipped)(model, t(0.5, 30))[0].backward()
    assert_near(model.weight.grad, t(0.75)[None])
    noisy = sf.as_loss(sf.add_noise(clipped, 1.0))
    draws = [torch.autograd.grad(noisy(model, t(0))[0], model.weight)[0].item() for _ in range(2)]
    assert draws[0] != draws[1]


def test_a_users_combinator_may_run_other_weights():
    def doubled(inner, state, batch):
        return inner(state.replace(params={n: 2 * p for n, p in state.params.items()}), batch)

    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    grads = sf.wrap(sf.grad(lambda model, x: model(x).square().sum()), doubled)
    sf.as_loss(grads)(model, t(1))[0].backward()
    assert (model.weight.item(), model.weight.grad.item()) == (1, 4)


# Trials


def test_a_bare_loss_whose_parts_differ_from_the_whole_is_refused():
    with pytest.raises(sf.LossError, match="plain scalar"):
        halves(lambda model, batch: model(batch[0]).square().sum())(mlp(), rows())


def test_padding_that_the_model_sees_stays_in():
    def loss_fn(model, batch):
        return padded.loss_fn(model, {**batch, "attention_mask": batch["attention_mask"] * 0 + 1})

    grads = sf.trim_padding(sf.grad(loss_fn), MASKS)
    with pytest.warns(sf.StepfnWarning, match="leaves the padding in"):
        assert_as_plain(grads, loss_fn, padded.Model(), [tokens(90, 3, 5), tokens(90, 4, 4)])


def test_trials_are_rare_and_come_again_in_another_mode():
    calls, model = [], mlp()
    loss_fn = halves(lambda model, batch: calls.append(1) or mse(model, batch))

    def passes():
        calls.clear()
        loss_fn(model, rows())
        return len(calls)

    assert [number for number in range(20) if passes() > 2] == [0, 16]
    model.eval()
    assert passes() > 2


# Refusals


@pytest.mark.parametrize("kind", [nn.Parameter, torch.Tensor.requires_grad_])
def test_a_trained_tensor_outside_the_model_is_refused(kind):
    outside = kind(torch.ones(()))
    with pytest.raises(sf.LossError, match="would get no gradient"):
        halves(lambda model, batch: outside * mse(model, batch))(mlp(), rows())


def test_a_term_that_the_model_keeps_is_refused_outside():
    def loss_fn(model, batch):
        model.penalty = model[0].weight.square().sum()
        return mse(model, batch)

    loss, _ = halves(loss_fn)(model := mlp(), rows())
    with pytest.raises(sf.LossError, match="would be lost"):
        (loss + model.penalty).backward()


@attrs.frozen
class Anchored(sf.GradFn):
    inner: sf.GradFn

    def init_slots(self, state):
        return state.with_extra("anchor", state.params)

    def __call__(self, state, batch):
        return self.inner(state, batch)


def test_what_cannot_be_right_is_refused_with_its_remedy():
    grads, model, batch = sf.grad(mse), mlp(), rows()
    with pytest.raises(sf.CompositionError, match=r"as_loss\(step.grads\)"):
        sf.as_loss(sf.optimize(grads, sf.optim.sgd()))
    with pytest.raises(sf.CompositionError, match=r"as_loss\(grad\(loss_fn\)"):
        sf.as_loss(mse)
    with pytest.raises(sf.CompositionError, match="DistributedDataParallel"):
        sf.as_loss(sf.shard(grads, "params"))
    with pytest.raises(sf.CompositionError, match="buffers of the model"):
        sf.as_loss(Anchored(grads))(model, batch)
    with pytest.raises(sf.LossError, match=r"Shared\(count\)"):
        halves(lambda model, batch, context: mse(model, batch) * context.updates)(model, batch)
    with pytest.raises(sf.BatchError, match="inside the loss function"):
        halves()(model, (batch[0] * torch.ones((), requires_grad=True), batch[1]))
    with pytest.raises(sf.ModelError, match="a process for each"):
        halves()(nn.DataParallel(model), batch)
    with pytest.raises(sf.ModelError, match="Run one forward pass"):
        halves()(nn.LazyLinear(2), batch)
    with pytest.raises(sf.ModelError, match=r"nn\.Module"):
        halves()({"w": t(1)}, batch)
