"""A loss that is a bare scalar gives the whole batch's result in any split, or raises."""

import copy
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepfn as sf
from padded import MASKS, pretrained_kind, tokens
from stepfn import optim
from support import assert_holds, assert_near, assert_same, library, mse, on, plain_loop, run, t
from zoo import ZOO, mlp, pairs

LABELS = torch.tensor([[0, 2, 1], [1, 1, 0], [2, -100, -100], [-100, -100, -100]])
CLASSES, IN_ORDER = t(1, 5, 0.5), torch.arange(3)


def labelled():
    return torch.randn(4, 3, 2), LABELS


def unreduced(logits, y):
    return F.cross_entropy(logits, y, reduction="none")


def soft(logits, y):
    return F.cross_entropy(logits, F.one_hot(y.clamp(min=0), 3).mT.float(), CLASSES)


MEANS = {
    "ignored": F.cross_entropy,
    "module": lambda z, y: nn.CrossEntropyLoss(ignore_index=0)(z, y.clamp(min=0)),
    "class weights": lambda z, y: F.cross_entropy(z, y, CLASSES, label_smoothing=0.1),
    "nll": lambda z, y: F.nll_loss(z.log_softmax(1), target=y, weight=CLASSES),
    "own labels": lambda z, y: F.cross_entropy(z, y.masked_fill(y == 1, -100)),
    "probabilities": soft,
    "two heads": lambda z, y: sum(F.cross_entropy(x, y.long(), CLASSES) for x in (z, z.tanh())),
    "scaled": lambda z, y: 3 * F.cross_entropy(z, y) + 0 * unreduced(z, y).sum(),
}


def sgd(params):
    return torch.optim.SGD(params, 0.5)


def by_microbatches(loss_fn, model, batch, backend, count=4):
    step = sf.compile(sf.make_step(loss_fn, optim.sgd(0.5), microbatches=count), backend)
    return step(step.init(model), batch)[0]


def by_given_parts(loss_fn, model, batch, backend):
    return by_microbatches(loss_fn, model, sf.Microbatches(sf.split(batch, 2)), backend, 1)


def by_calls(loss_fn, model, batch, backend):
    step = sf.compile(sf.accumulate_calls(sf.make_step(loss_fn, optim.sgd(0.5)), 4), backend)
    return run(step, step.init(model), sf.split(batch, 4))[0]


def by_own_merge(loss_fn, model, batch, backend):
    def halves(inner, state, batch):
        first, second = (inner(state, part) for part in sf.split(batch, 2))
        return first.merge(second)

    step = sf.compile(sf.optimize(sf.wrap(sf.grad(loss_fn), halves), optim.sgd(0.5)), backend)
    return step(step.init(model), batch)[0]


def by_vmap(loss_fn, model, batch, backend):
    step = sf.make_step(loss_fn, optim.sgd(0.5), microbatches=2)
    both, _ = sf.compile(sf.vmap(step), backend)(sf.stack([step.init(model)] * 2), batch)
    return sf.unstack(both)[1]


def by_evaluate(loss_fn, model, batch, backend):
    step = sf.compile(sf.eval_step(sf.grad(loss_fn)), backend)
    return sf.evaluate(step, step.init(model), sf.split(batch, 2))["loss"]


SPLITS = [by_microbatches, by_given_parts, by_calls, by_own_merge, by_vmap]


def check_whole(split, loss_fn, model, batch, backend="eager"):
    found = split(loss_fn, model, batch, backend)
    if split is by_evaluate:
        assert found == pytest.approx(loss_fn(copy.deepcopy(model).eval(), batch).item(), rel=1e-5)
    else:
        assert_holds(found, plain_loop(model, loss_fn, [batch], sgd)[0])


@on("eager", "blind", "recorded", "staged")
@pytest.mark.in_turn(6)
@pytest.mark.parametrize("mean", MEANS)
@pytest.mark.parametrize("split", [*SPLITS, by_evaluate])
def test_one_cross_entropy_counts_by_its_denominator(backend, split, mean):
    def loss_fn(model, batch):
        return MEANS[mean](model(batch[0]).mT, batch[1])

    check_whole(split, loss_fn, nn.Linear(2, 3), labelled(), backend)


@on("eager", "aot_eager")
@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs torch 2.13")
def test_a_linear_cross_entropy_counts_by_its_denominator_too(backend):
    def loss_fn(model, batch):
        x, y = batch[0].flatten(0, 1), batch[1].flatten()
        return F.linear_cross_entropy(x, model.weight, y, linear_bias=model.bias, weight=CLASSES)

    check_whole(by_given_parts, loss_fn, nn.Linear(2, 3), labelled(), backend)


@on("aot_eager")
@pytest.mark.parametrize("split", [by_given_parts, by_evaluate])
def test_the_denominator_is_seen_across_graph_breaks(backend, split):
    def loss_fn(model, batch):
        logits = model(batch[0]).mT
        torch._dynamo.graph_break()
        loss = nn.CrossEntropyLoss(CLASSES)(logits, batch[1])
        torch._dynamo.graph_break()
        return 2 * loss

    check_whole(split, loss_fn, nn.Linear(2, 3), labelled(), backend)


@on("aot_eager")
def test_a_cross_entropy_that_no_graph_shows_is_right_or_refused(backend):
    def checkpointed(model, batch):
        return checkpoint(
            lambda z: F.cross_entropy(z.mT, batch[1]), model(batch[0]), use_reentrant=False
        )

    def outside(model, batch):
        return torch.compiler.disable(F.cross_entropy)(model(batch[0]).mT, batch[1])

    with pytest.warns(sf.StepfnWarning, match="in a checkpoint, return a Loss"):
        check_whole(by_given_parts, checkpointed, nn.Linear(2, 3), labelled(), "auto")
    with pytest.raises(sf.LossError):
        by_given_parts(outside, nn.Linear(2, 3), labelled(), backend)


@pytest.mark.compile
def test_a_part_of_the_loss_may_be_compiled_by_the_user():
    @torch.compile(backend="eager", fullgraph=True)
    def whole(z, y):
        return F.cross_entropy(z.flatten(1).unflatten(1, (3, 3)).mT, y)

    @torch.compile(backend="eager")
    def broken(z):
        for _ in range(2):
            z = z.square().sqrt().tanh()
            torch._dynamo.graph_break()
        return z

    check_whole(
        by_given_parts,
        lambda m, b: whole(broken(m(b[0])), b[1]),
        nn.Linear(2, 3),
        labelled(),
        "eager",
    )


@pytest.mark.compile
def test_the_denominator_is_seen_under_the_users_own_compile():
    def loss_fn(model, batch):
        return nn.CrossEntropyLoss()(model(batch[0]).mT, batch[1])

    model, batch = nn.Linear(2, 3), labelled()
    step = sf.make_step(loss_fn, optim.sgd(0.5), microbatches=2)
    state, _ = torch.compile(step, backend="aot_eager", fullgraph=True)(step.init(model), batch)
    assert_holds(state, plain_loop(model, loss_fn, [batch], sgd)[0])


@pytest.mark.parametrize("name", ["gpt2", "llama", "distilbert"])
@pytest.mark.parametrize("shortcut", ["microbatches", "trim"])
def test_a_hugging_face_model_needs_no_loss(name, shortcut):
    def own(model, batch):
        return model(**batch).loss

    model, head, explicit = pretrained_kind(name)
    options = {"trim": MASKS, "head": head} if shortcut == "trim" else {"microbatches": 3}
    step, batch = sf.make_step(own, optim.sgd(0.5), **options), tokens(90, 70, 9, 4, 1, 1)
    state, metrics = step(step.init(model), batch)
    assert_holds(state, plain_loop(model, own, [batch], sgd)[0])
    assert metrics["weight"] == explicit(model, batch).weight


def test_a_batch_without_labels_is_a_skip_unless_the_loss_has_other_terms():
    def both(model, batch):
        return F.cross_entropy(model(batch[0]).mT, batch[1]).nan_to_num() + model.bias.exp().sum()

    model, batch = nn.Linear(2, 3), (torch.randn(1, 3, 2), LABELS[3:])
    step = sf.make_step(lambda m, b: F.cross_entropy(m(b[0]).mT, b[1]), optim.sgd(0.5))
    metrics = step(step.init(model), batch)[1]
    assert (metrics["weight"], metrics["loss"], metrics["applied"]) == (0, 0, False)
    check_whole(by_microbatches, both, model, batch)


def test_each_clipped_example_counts_once():
    grads = sf.clip_per_example(sf.grad(lambda m, b: F.cross_entropy(m(b[0]).mT, b[1])), 1e9)
    model, (x, y) = nn.Linear(2, 3), labelled()
    found = grads(grads.init(model), (x, y))
    sum(F.cross_entropy(model(x[row]), y[row]) for row in range(3)).backward()
    assert found.weight == 3
    assert_near(found.sums, {name: p.grad for name, p in model.named_parameters()})


def test_a_loss_may_be_explicit_for_some_batches_only():
    def loss_fn(w, y):
        return F.cross_entropy(w.expand(len(y), 2), y) if y.max() >= 0 else sf.Loss(w.sum(), 0)

    grads = sf.grad(loss_fn)
    state, batches = grads.init(torch.zeros(2)), [[-100], [0, -100, 1], [-100], [1, -100]]
    assert [grads(state, torch.tensor(y)).weight for y in batches] == [0, 2, 0, 1]


def test_an_explicit_loss_keeps_the_fast_path_of_attention():
    def loss_fn(model, batch):
        return sf.Loss(model(batch[0], src_key_padding_mask=batch[1]).square().sum(), 1)

    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    batch = torch.randn(2, 3, 4), torch.tensor([[False] * 3, [False, True, True]])
    step = sf.eval_step(sf.grad(loss_fn))
    state = step.init(model)
    with torch.no_grad():
        wanted = loss_fn(model.eval(), batch).total  # with zeros for the padding
    assert [step(state, batch)[1]["loss"] for _ in range(2)] == [wanted] * 2


def test_no_other_thread_is_watched():
    def loss_fn(w, y):
        other = threading.Thread(target=F.cross_entropy, args=(torch.ones(9, 2), y.new_ones(9)))
        other.start(), other.join()
        return F.cross_entropy(w.expand(len(y), 2), y)

    grads = sf.grad(loss_fn)
    assert grads(grads.init(torch.zeros(2)), torch.tensor([0, 1, -100])).weight == 2


def with_mask(*lengths):
    return torch.randn(4, 3, 2), (torch.arange(3) < t(*lengths)[:, None]).float()


def own_mask(model, batch):
    return (model(batch[0]).square().sum(2) * batch[1]).sum() / batch[1].sum()


def contrastive(model, batch):
    z = model(batch[0])
    return F.cross_entropy(z[:, 0] @ z[:, 1].T, torch.arange(len(z)))


def two_entropies(model, batch):
    z, y = model(batch[0]).mT, (batch[1].long() - 1) * 100
    return F.cross_entropy(z, y) + F.cross_entropy(z[..., 0], y[:, 0])


NO_MEANS = {
    "a sum": lambda m, b: m(b[0]).square().sum(),
    "a sum with dropout": lambda m, b: F.dropout(m(b[0]), 0.5).square().sum(),
    "a sum with NumPy's noise": lambda m, b: (
        (m(b[0]) + torch.tensor(np.random.rand(len(b[0]), 1, 1)).float() / 9).square().sum()
    ),
    "a mask": own_mask,
    "time first": lambda m, b: m(b[0]).cumsum(0).square().mean(),
    "contrastive": contrastive,
    "the same labels for each example": lambda m, b: (
        sum(F.cross_entropy(z, IN_ORDER) for z in m(b[0])) / len(b[0])
    ),
    "two cross-entropies": two_entropies,
}


@on("eager", "blind", "recorded")
@pytest.mark.in_turn(5)
@pytest.mark.parametrize("name", NO_MEANS)
@pytest.mark.parametrize("split", [*SPLITS, by_evaluate])
def test_a_loss_whose_parts_do_not_give_the_whole_is_refused(backend, split, name):
    with pytest.raises(sf.LossError, match=r"return sf\.Loss\.from_mean\(loss, weight=count\)"):
        split(NO_MEANS[name], nn.Linear(2, 3), with_mask(3, 1, 1, 2), backend)


@pytest.mark.parametrize("split", [by_microbatches, by_given_parts, by_evaluate])
def test_parts_that_are_each_evenly_padded_are_refused_too(split):
    with pytest.raises(sf.LossError):
        split(own_mask, nn.Linear(2, 3), with_mask(3, 3, 1, 1), "eager")


@pytest.mark.parametrize("ignored", [-100, 255])
def test_class_zero_does_not_hide_a_label_that_is_ignored(ignored):
    def loss_fn(model, batch):
        logits, y = model(batch[0]).movedim(-1, 1), batch[1]
        return F.cross_entropy(logits, y, None, None, ignored, None, "sum") / (y != ignored).sum()

    labels = torch.ones(4, 2, 3, dtype=torch.int64)
    labels[0], labels[3, 0] = 0, ignored
    with pytest.raises(sf.LossError):
        by_given_parts(loss_fn, nn.Linear(2, 3), (torch.randn(4, 2, 3, 2), labels), "eager")


def test_a_trial_of_almost_equal_examples_is_not_the_last():
    grads = sf.accumulate(sf.precision(sf.grad(own_mask), "bf16"), 3)
    batch = torch.randn(3, 99, 2), (torch.arange(99) < t(99, 98, 2)[:, None]).float()
    with pytest.raises(sf.LossError):
        grads(grads.init(nn.Linear(2, 3)), batch)


@on("eager", "recorded")
def test_padding_that_only_a_later_batch_has_is_refused_before_any_harm(backend):
    step = sf.compile(sf.make_step(own_mask, optim.sgd(0.1), microbatches=2), backend, donate=True)
    state, _ = run(step, step.init(nn.Linear(2, 3)), [with_mask(3, 3, 3, 3)] * 5)
    before = state.clone()
    for _ in range(2):
        with pytest.raises(sf.LossError):
            step(state, with_mask(3, 3, 3, 1))
    assert_same(state, before)


def test_a_loss_that_serves_one_size_of_batch_is_tried_at_that_size():
    def sized(loss_fn):
        return lambda m, b: loss_fn(m, (b[0].view(2, 3, 2), b[1]))

    def mean(model, batch):
        return model(batch[0]).square().mean()

    model, batch = nn.Linear(2, 3), with_mask(3, 1, 1, 2)
    state = by_given_parts(sized(mean), model, batch, "eager")
    assert_holds(state, plain_loop(model, mean, [batch], sgd)[0])
    with pytest.raises(sf.LossError):
        by_given_parts(sized(own_mask), model, batch, "eager")


def test_a_batch_norm_hides_no_fault_even_if_the_loss_sets_the_mode():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    with pytest.raises(sf.LossError):
        by_given_parts(lambda m, b: own_mask(m.train(), b), model, with_mask(3, 1, 1, 2), "eager")


@pytest.mark.parametrize("wrt", [None, "1.*"])
def test_single_examples_of_a_large_model_are_tried_on_a_gradient(wrt):
    def shifted(loss_fn):  # as in bf16, where rounding would hide the difference in the loss
        return sf.accumulate(sf.grad(lambda m, b: loss_fn(m[1], b) + 1e5, wrt), 4)

    model = nn.ModuleList([nn.Linear(3000, 3000), nn.Linear(2, 3)])
    sound, unsound = shifted(lambda m, b: m(b[0]).square().mean()), shifted(own_mask)
    assert sound(sound.init(model), with_mask(3, 1, 1, 2)).weight == 4
    with pytest.raises(sf.LossError, match=r"1\.bias"):
        unsound(unsound.init(model), with_mask(3, 1, 1, 2))


def test_the_small_batches_of_a_trial_cause_no_warning(recwarn):
    def loss_fn(model, batch):
        return F.mse_loss(model(batch[0]).squeeze(), batch[1])

    check_whole(by_given_parts, loss_fn, nn.Linear(2, 1), (torch.randn(4, 2), torch.randn(4)))
    assert not recwarn.list


@on("eager", "recorded")
def test_fit_refuses_at_once_what_its_validation_would(backend):
    step = sf.compile(sf.make_step(own_mask, optim.sgd(0.1)), backend)
    state, data = step.init(nn.Linear(2, 3)), [with_mask(3, 1, 1, 2)] * 5
    with pytest.raises(sf.LossError) as refusal:
        sf.fit(step, state, data, max_epochs=1, validation=data[:2], progress=False)
    assert refusal.value.state.counters.updates == 1
    _, history = sf.fit(step, state, data, max_epochs=1, validation=data[:1], progress=False)
    assert history.updates == 5


@pytest.mark.parametrize("name", NO_MEANS)
def test_an_explicit_loss_and_a_single_part_are_not_tried(name):
    calls = []

    def loss_fn(model, batch):
        calls.append(1)
        return NO_MEANS[name](model, batch)

    model, batch = nn.Linear(2, 3), with_mask(3, 1, 1, 2)
    by_microbatches(lambda m, b: sf.Loss(loss_fn(m, b), 1), model, batch, "eager", 2)
    state = by_microbatches(loss_fn, model, batch, "eager", 1)
    sf.evaluate(sf.eval_step(sf.grad(loss_fn)), state, [batch])
    assert len(calls) == 4


def test_ragged_batches_that_cannot_be_tried_are_refused():
    parts = [(t(0, 0), t(1)), (t(0, 0), t(1, 2, 3))]
    grads = sf.accumulate(sf.grad(lambda w, b: w * b[1].mean()))
    with pytest.raises(sf.LossError, match="ragged"):
        grads(grads.init(torch.ones(())), sf.Microbatches(parts))
    singles = sf.Microbatches(SimpleNamespace(x=t(*[n] * n)) for n in (1, 3))
    grads = sf.accumulate(sf.grad(lambda w, b: w * b.x.mean()))
    assert grads(grads.init(torch.ones(())), singles).mean() == 2


def test_a_mean_over_the_nodes_of_graphs_is_refused():
    data = library("torch_geometric.data")
    graphs = data.Batch.from_data_list([data.Data(x=torch.randn(n, 2)) for n in (1, 5, 2, 2)])
    with pytest.raises(sf.LossError):
        by_given_parts(lambda m, b: m(b.x).square().mean(), nn.Linear(2, 3), graphs, "eager")


def test_a_time_first_batch_counts_by_its_labels_while_nothing_cuts_it():
    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0]).cumsum(0).flatten(0, 1), batch[1].flatten())

    model, (x, y) = nn.Linear(2, 3), labelled()
    x, y = x.transpose(0, 1), y.T
    step, parts = sf.eval_step(sf.grad(loss_fn)), [(x[:, :2], y[:, :2]), (x[:, 2:], y[:, 2:])]
    found = sf.evaluate(step, step.init(model), parts)["loss"]
    assert found == pytest.approx(loss_fn(model, (x, y)).item())
    with pytest.raises(sf.LossError, match="time is the batch's first"):
        by_microbatches(loss_fn, model, (x, y), "eager", 2)


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.detach().float().mean(), 0.5)
        return x - self.mean


def noisy(draw):
    return lambda m, b: mse(m, (b[0] + draw(b[0]), b[1]))


def masked_out(model, batch):
    y = batch[1].argmax(1).where(torch.rand(len(batch[1])) < 0.3, -100)
    return F.cross_entropy(model(batch[0]), y), (y != -100).sum()


SOUND = {
    "dropout": (lambda: mlp(nn.Dropout(0.5)), mse),
    "batch norm": (lambda: mlp(nn.BatchNorm1d(5)), mse),
    "no statistics": (lambda: mlp(nn.BatchNorm1d(5, track_running_stats=False)), mse),
    "functional": (mlp, lambda m, b: F.batch_norm(m(b[0]), None, None, training=True).exp().mean()),
    "own statistics": (lambda: mlp(Running()), mse),
    "observer": (lambda: mlp(torch.ao.quantization.FakeQuantize()), mse),
    "normal": (mlp, noisy(torch.randn_like)),
    "timesteps": (mlp, noisy(lambda x: torch.randint(1000, (len(x), 1)) / 1000)),
    "gumbel": (mlp, noisy(lambda x: F.gumbel_softmax(x, hard=True))),
    "beta": (mlp, noisy(lambda x: torch.distributions.Beta(x.exp(), 1).sample())),
    "mixup": (mlp, noisy(lambda x: x[torch.randperm(len(x))] * np.random.beta(1, 1))),
    "numpy": (mlp, noisy(lambda x: torch.tensor(np.random.randn(*x.shape)).float())),
    "masking": (mlp, lambda m, b: masked_out(m, b)[0]),
    "penalty": (mlp, lambda m, b: mse(m, b) + sum(p.square().sum() for p in m.parameters())),
}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_loss_passes_and_the_trial_changes_nothing(name, precision):
    build, loss_fn = SOUND[name]
    model, batches = build(), [pairs(12) for _ in range(18)]

    def explicit(model, batch):
        if name == "masking":
            return sf.Loss.from_mean(*masked_out(model, batch))
        return sf.Loss.from_mean(loss_fn(model, batch), len(batch[0]))

    tried, untried = (
        sf.make_step(x, optim.sgd(0.01), microbatches=3, precision=precision)
        for x in (loss_fn, explicit)
    )
    before = torch.get_rng_state()
    found = run(tried, tried.init(model, seed=0), batches)[0]
    assert torch.equal(torch.get_rng_state(), before)
    assert_same(found, run(untried, untried.init(model, seed=0), batches)[0])


@pytest.mark.parametrize("name", sorted(ZOO.keys() - {"graph_break"}))  # It branches on all rows.
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_zoo_passes(name, precision):
    model, loss_fn, make_batch = ZOO[name]()
    step = sf.make_step(loss_fn, optim.sgd(0.01), precision=precision)
    parts = sf.Microbatches([make_batch(), make_batch()])
    assert step(step.init(model), parts)[1]["applied"]


@pytest.mark.parametrize("size", [1, 2])
def test_parts_of_different_tasks_pass(size):
    def loss_fn(model, batch):
        return model[int(batch[1][0])](batch[0]).square().mean()

    model = nn.ModuleList([nn.Linear(2, 1), nn.Linear(2, 1)])
    parts = [(torch.randn(size, 2), torch.full((size,), task)) for task in (0, 1)]
    state = by_microbatches(loss_fn, model, sf.Microbatches(parts), "eager")
    wanted, _ = plain_loop(model, lambda m, b: sum(loss_fn(m, x) for x in b) / 2, [parts], sgd)
    assert_holds(state, wanted)


def test_the_trial_puts_back_what_the_loss_closes_over():
    generator, count, teacher = torch.Generator().manual_seed(1), torch.zeros(()), nn.BatchNorm1d(4)

    def loss_fn(model, batch):
        count.add_(1), teacher(batch[0])
        return mse(model, (batch[0] + torch.rand(batch[0].shape, generator=generator), batch[1]))

    batch, twin, wanted = pairs(8), torch.Generator().manual_seed(1), nn.BatchNorm1d(4)
    by_microbatches(loss_fn, mlp(), batch, "eager", 2)
    for x in batch[0].chunk(2):
        wanted(x), torch.rand(x.shape, generator=twin)
    assert count == 2 and torch.equal(generator.get_state(), twin.get_state())
    assert_same(teacher.state_dict(), wanted.state_dict())
