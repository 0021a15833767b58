"""`trim_padding`, against the plain loop on the whole, padded batch."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepfn as sf
from padded import MASKS, Model, loss_fn, pretrained_kind, tokens
from stepfn import optim, testing
from stepfn.padding import cheapest
from support import assert_holds, assert_near, assert_same, graphs_compiled, on, plain_loop, run

LENGTHS = 9, 90, 3, 80, 10, 1


def trimming(loss, max_tokens=None, masks=MASKS):
    return sf.optimize(sf.trim_padding(sf.grad(loss), masks, max_tokens), optim.sgd(0.1))


def assert_plain(step, model, loss, batches):
    state, history = run(step, step.init(model), batches)
    expected, losses = plain_loop(model, loss, batches, lambda p: torch.optim.SGD(p, 0.1))
    assert_holds(state, expected)
    assert [m["loss"].item() for m in history] == pytest.approx(losses, rel=1e-5)


def shapes_seen(batch, max_tokens=None):
    seen = []

    def noting(model, batch):
        seen.append({key: tuple(x.shape) for key, x in batch.items()})
        return loss_fn(model, batch)

    step = trimming(noting, max_tokens)
    state, _ = step(step.init(Model()), batch)  # with its trial
    assert max(math.prod(x["labels"]) for x in seen) <= max(
        max_tokens or 180, batch["labels"].shape[1]
    )
    seen.clear()
    step(state, batch)
    return seen


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "llama", "distilbert"])
def test_hugging_face_models_get_the_untrimmed_gradient(name, left):
    model, head, loss = pretrained_kind(name)
    step = sf.make_step(loss, optim.sgd(0.1), trim=MASKS, head=head)
    assert_plain(step, model, loss, [tokens(*LENGTHS, width=95, left=left) for _ in range(2)])


@on("eager", "blind")
def test_a_model_written_by_hand(backend):
    step = sf.make_step(loss_fn, optim.sgd(0.1), trim=MASKS, microbatches=2)
    batches = [tokens(*LENGTHS), tokens(4, 0, 2), tokens(7)]
    assert_plain(sf.compile(step, backend, donate=True), Model(), loss_fn, batches)


@on("aot_eager")
def test_the_count_of_graphs_is_bounded(backend):
    step = sf.compile(sf.make_step(loss_fn, optim.sgd(0.1), trim=MASKS, head="head"), backend)
    batches, before = (
        [tokens(*torch.randint(1, 120, (7,)).tolist()) for _ in range(25)],
        graphs_compiled(),
    )
    assert_plain(step, Model(), loss_fn, batches)
    assert graphs_compiled() - before <= 7 and sf.compile_report(step).fallbacks == ()


def test_only_the_listed_tensors_lose_columns():
    seen = shapes_seen({**tokens(*LENGTHS), "other": torch.zeros(6, 90)})
    assert [(x["labels"], x["other"]) for x in seen] == [((2, 90), (2, 90)), ((4, 10), (4, 90))]


def test_no_microbatch_is_over_max_tokens():
    seen = [x["input_ids"] for x in shapes_seen(tokens(*LENGTHS, width=200), max_tokens=100)]
    assert seen == [(1, 90), (1, 80), (4, 10)]


def test_make_step_hands_max_tokens_on():
    step = sf.make_step(loss_fn, optim.sgd(0.1), trim=MASKS, max_tokens=50)
    with pytest.raises(sf.BatchError, match="is 90 tokens long"):
        step(step.init(Model()), tokens(*LENGTHS))
    with pytest.raises(sf.ArgumentError, match="Pass trim too"):
        sf.make_step(loss_fn, optim.sgd(0.1), max_tokens=50)


@pytest.mark.parametrize("max_tokens", [None, 330])
def test_the_cut_is_the_cheapest_of_all(max_tokens):
    def cost(parts):
        sizes = [len(part) * lengths[part].max() for part in parts]
        return sum(sizes) + 64 * len(parts) if max(sizes) <= (max_tokens or 1e9) else np.inf

    for _ in range(5):
        lengths = torch.randint(1, 200, (6, 1)).numpy()
        labelings = itertools.product(*[range(row + 1) for row in range(6)])
        every = ([np.flatnonzero(np.array(x) == k) for k in set(x)] for x in labelings)
        found = cheapest(lengths, max_tokens, torch.device("cpu"), sort=True)
        assert cost(found) == min(map(cost, every))


def test_two_masks_in_a_nested_batch_and_microbatches():
    def both(model, batch):
        first, second = (loss_fn(model, batch[side]) for side in ("a", "b"))
        return sf.Loss(first.total + 2 * second.total, first.weight)

    masks = {f"{x}.attention_mask": [f"{x}.input_ids", f"{x}.labels"] for x in "ab"}
    batch, model = {"a": tokens(*LENGTHS), "b": tokens(50, 4, 2, 70, 3, 8)}, Model()
    step = trimming(both, masks=masks)
    assert_plain(step, model, both, [batch])
    state, parts = step.init(model), sf.Microbatches([*sf.split(batch, 2), None])
    assert_near(step(state, parts)[0].params, step(state, batch)[0].params)
    assert step(state, None)[1]["weight"] == 0


@pytest.mark.parametrize("rows", ["examples", "tokens"])
def test_concat_metrics_keep_the_order_of_the_batch(rows):
    def pick(batch):
        ids = batch["input_ids"]
        return ids if rows == "examples" else ids[batch["attention_mask"].bool()]

    def loss(model, batch):
        own = loss_fn(model, batch)
        return sf.Loss(own.total, own.weight, {"ids": sf.Concat(pick(batch), pad=0)})

    step, batch = trimming(loss), tokens(*LENGTHS)
    assert torch.equal(step(step.init(Model()), batch)[1]["ids"], pick(batch))


def without_mask(model, batch):
    return loss_fn(model, {**batch, "attention_mask": torch.ones_like(batch["labels"])})


def with_labelled_padding(model, batch):
    return loss_fn(model, {**batch, "labels": batch["input_ids"]})


def by_examples(model, batch):
    loss = loss_fn(model, batch)
    return sf.Loss.from_mean(loss.total / loss.weight, len(batch["labels"]))


def sensitive():
    model = Model()
    model.head.weight.data *= 10
    return model


def in_the_gradient_alone(model, batch):
    loss, leak = loss_fn(model, batch), model.embed(batch["input_ids"]).sum()
    return sf.Loss(loss.total + leak - leak.detach(), loss.weight)


def with_a_router(model, batch):
    """A small term over the tokens of all examples, which only one layer feels."""
    loss, kept = loss_fn(model, batch), batch["attention_mask"].bool()
    load = model.mix(model.embed(batch["input_ids"]).detach()[kept]).softmax(1).mean(0)
    return sf.Loss(loss.total + 0.5 * loss.weight * load.square().sum(), loss.weight)


def with_batch_norm(model, batch):
    logits = model(batch["input_ids"], batch["attention_mask"]).mT
    logits = F.batch_norm(logits, None, None, training=True) if model.training else logits
    return F.cross_entropy(logits, batch["labels"])


def untrimmed(cause=""):
    return pytest.warns(sf.StepfnWarning, match=f"leaves the padding in.*{cause}")


@pytest.mark.parametrize("max_tokens", [None, 100])
@pytest.mark.parametrize("loss", [without_mask, with_labelled_padding, in_the_gradient_alone])
def test_a_loss_that_sees_its_padding_keeps_it(loss, max_tokens):
    batches = [tokens(5, 5), tokens(*LENGTHS), tokens(*LENGTHS)]  # The first cannot tell.
    with untrimmed("differs by") as caught:
        assert_plain(trimming(loss, max_tokens), sensitive(), loss, batches)
    assert len(caught) == 1


@pytest.mark.parametrize("loss", [by_examples, with_a_router, with_batch_norm])
def test_a_loss_that_a_split_changes_keeps_its_batch_whole(loss):
    with untrimmed("differs by"):
        assert_plain(trimming(loss), Model(), loss, [tokens(90, 3, 9, 12, 5)])


def test_labels_that_turn_up_in_the_padding_of_a_later_batch_are_noticed():
    later = tokens(*LENGTHS)
    later["labels"][4, 10:20] = 7
    with untrimmed():
        assert_plain(trimming(loss_fn), Model(), loss_fn, [tokens(*LENGTHS), later])


def test_a_batch_that_is_much_wider_is_tried_again():
    def longrope(model, batch):
        loss = loss_fn(model, batch)
        return sf.Loss(loss.total * (2 if batch["labels"].shape[1] > 64 else 1), loss.weight)

    with untrimmed():
        assert_plain(trimming(longrope), Model(), longrope, [tokens(9, 60), tokens(9, 70, 8)])


def test_a_first_trial_that_shows_nothing_is_repeated():
    def preference(model, batch):
        """As in DPO. The fault is in a term that is zero, and flat, until the model has moved."""
        ids, mask = batch["input_ids"], batch["attention_mask"]
        gain = (model(ids, mask) - reference(ids, mask))[..., 0]
        total = ((gain * mask).sum(1) - 1).square().sum() + gain.square().sum()
        return sf.Loss(total / 100, len(ids))

    model = Model()
    reference = copy.deepcopy(model).requires_grad_(False)
    with untrimmed():
        assert_plain(trimming(preference), model, preference, [tokens(9, 2, 3)] * 3)


def test_a_tensor_that_is_not_listed_is_named():
    step = trimming(loss_fn, masks={"attention_mask": ["input_ids"]})
    with untrimmed(r"\['labels'\] are shaped like a mask"):
        assert_plain(step, Model(), loss_fn, [tokens(*LENGTHS)])


def test_a_microbatch_that_is_too_short_for_the_model_is_widened():
    def needs_twelve(model, batch):
        F.avg_pool1d(batch["attention_mask"].float(), 12)
        widths.append(batch["labels"].shape[1])
        return loss_fn(model, batch)

    widths = []
    assert_plain(trimming(needs_twelve), Model(), needs_twelve, [tokens(90, 5, 4)] * 2)
    assert widths[-4:-2] == [90, 20]  # The last two are the plain loop's.


def with_dropout():
    model = sensitive()
    model.mix = nn.Sequential(model.mix, nn.Dropout(0.5))
    return model


def test_the_rounding_of_a_large_vocabulary_is_no_fault():
    """The sum over it drops tiny terms, and how many depends on the divisor of the mean."""
    torch.manual_seed(1)
    head, prior = torch.randn(50_000, 8) * 0.1 + 10, torch.randn(50_000) * 3
    widths = []

    def loss(weight, batch):
        log_probs = ((batch["x"] * weight) @ head.T + prior).log_softmax(-1)
        entropy = -(log_probs.exp() * log_probs).sum(-1)
        gain = log_probs.gather(-1, batch["y"][..., None])[..., 0] + 0.01 * entropy
        widths.append(gain.shape[1])
        return sf.Loss(-(gain * batch["mask"]).sum(), batch["mask"].sum())

    mask = (torch.arange(100) < torch.tensor([[100], [3], [5]])).long()
    batch = {"x": torch.randn(3, 100, 8), "y": torch.randint(50_000, (3, 100)), "mask": mask}
    step = trimming(loss, masks={"mask": ["x", "y"]})
    step(step.init(torch.zeros(8)), batch)
    assert sorted(widths[-2:]) == [5, 100]


def test_dropout_does_not_hide_a_fault():
    with untrimmed("sees the padding"):
        (step := trimming(with_labelled_padding))(step.init(with_dropout()), tokens(*LENGTHS))


def test_noise_that_cannot_be_fixed_keeps_the_padding():
    def noisy(model, batch):
        loss = loss_fn(model, batch)
        return sf.Loss(loss.total * np.random.rand(batch["labels"].numel()).mean(), loss.weight)

    with untrimmed():
        (step := trimming(noisy))(step.init(Model()), tokens(*LENGTHS))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_dropout_and_noise_pass_and_a_resumed_run_is_the_same(precision):
    def noisy(model, batch):
        assert model.training
        logits = model(batch["input_ids"], batch["attention_mask"])
        loss = F.cross_entropy((logits + torch.randn_like(logits)).mT, batch["labels"])
        return loss + model.head.weight.square().mean()

    def make():
        return sf.make_step(noisy, optim.adamw(), trim=MASKS, precision=precision)

    step, batches = make(), [tokens(*LENGTHS) for _ in range(5)]
    half, _ = run(step, step.init(with_dropout()), batches[:3])
    assert_same(run(make(), half, batches[3:]), run(step, half, batches[3:]))


@pytest.mark.slow
def test_check_step_names_a_model_that_sees_its_padding():
    batches = [tokens(9, 2, 4, 7) for _ in range(3)]
    good = sf.make_step(loss_fn, optim.adamw(), trim=MASKS, head="head")
    testing.check_step(good, Model(), batches, backend="eager")
    with untrimmed(), pytest.raises(AssertionError, match="sees its padding"):
        testing.check_step(trimming(in_the_gradient_alone), Model(), batches, backend="eager")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": None}, "needs a tensor 'labels'"),
        ({"attention_mask": torch.ones(2, 1, 9, 9)}, r"has shape \(2, 1, 9, 9\)"),
        ({"attention_mask": -torch.ones(2, 9)}, "has negative values"),
        ({"labels": torch.zeros(2)}, "does not begin with that of its mask"),
        ({"attention_mask": torch.ones(2, 9)}, "Example 0 of the batch is 9 tokens long"),
    ],
)
def test_bad_batches(change, message):
    step = trimming(loss_fn, max_tokens=8)
    with pytest.raises(sf.BatchError, match=message):
        step(step.init(Model()), {**tokens(4, 6, width=9), **change})


@pytest.mark.parametrize("masks", ["mask", {}, {"mask": "ids"}, {"a": ["x"], "b": ["x"]}])
def test_bad_masks(masks):
    with pytest.raises(sf.ArgumentError, match="masks"):
        trimming(loss_fn, masks=masks)


def test_a_carry_is_refused():
    with pytest.raises(sf.CompositionError, match="carry"):
        trimming(loss_fn).init(Model(), carry=torch.zeros(2))


def test_under_vmap_nothing_is_trimmed():
    step, batch = trimming(loss_fn, 200), tokens(*LENGTHS)
    stacked, _ = sf.vmap(step)(sf.stack([state := step.init(Model())] * 2), batch)
    assert_near(sf.unstack(stacked)[0].params, step(state, batch)[0].params)
