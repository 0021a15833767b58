"""`per_token`, against its function on all the logits."""

import copy
import functools
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepfn as sf
from heads import SLICE, V, head_products, is_fused, picked, small_chunks, train, with_head  # noqa: F401
from padded import MASKS, Model, pretrained_kind, tokens
from stepfn import optim
from support import assert_near, graphs_compiled, on

Scores = namedtuple("Scores", "log_prob entropy best")


def scores(logits, labels):
    log_probs = logits.float().log_softmax(-1)
    chosen = log_probs[torch.arange(len(labels), device=labels.device), labels.clamp(min=0)]
    return Scores(chosen, -(log_probs.exp() * log_probs).sum(-1), logits.argmax(-1))


def policy_loss(logits, labels):
    found = sf.per_token(scores, logits[:, :-1], labels := labels[:, 1:])
    gain = found.log_prob * (1 + (found.best != labels)) + 0.3 * found.entropy
    return -(gain * (labels >= 0)).sum() / 10


def divergence(student, teacher):
    return F.kl_div(student.log_softmax(-1), teacher.softmax(-1), reduction="none").sum(-1)


def logits_of(model, batch):
    return model(batch["input_ids"], batch["attention_mask"])


def gradient(loss, model, batch, head="head"):
    grads = sf.fuse_head(sf.grad(loss), head)
    return grads(grads.init(model), batch).mean()


def test_without_a_fused_head_it_is_one_call_on_all_tokens():
    logits, labels, seen = torch.randn(2, 3, 4, V), torch.randint(V, (2, 3, 4)), []

    def fn(x, y):
        seen.append((x.shape, y.shape))
        return {"top": x.topk(2).values, "both": (picked(x, y), None)}

    found = sf.per_token(fn, logits, labels)
    assert seen == [((24, V), (24,))] and found["both"][1] is None
    assert_near(found, {"top": logits.topk(2).values, "both": (picked(logits, labels), None)})


@settings(max_examples=30)
@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=3),
    st.sets(st.sampled_from(["hidden", "weight", "bias", "other"]), min_size=1),
    st.sets(st.sampled_from(["one", "many"]), min_size=1),
)
def test_results_and_gradients_are_those_of_the_whole(shape, trained, used):
    def fn(x, other):
        results = {
            "one": (x * other.sum(1)).logsumexp(-1),
            "many": x[:, :3].sin() * other[:, 0, :3],
        }
        return {"best": x.argmax(-1), **{name: results[name] for name in sorted(used)}}

    def total(found):
        return sum((found[name] * found[name].detach().cos()).sum() for name in used)

    def loss(model, _):
        seen.append(found := sf.per_token(fn, model(model.hidden), model.other))
        return sf.Loss(total(found), 1)

    seen, model = [], nn.Sequential(nn.Linear(3, V))
    model.hidden = nn.Parameter(torch.randn(*shape, 3))
    model.other = nn.Parameter(torch.randn(*shape, 2, V))
    for name, param in model.named_parameters():
        param.requires_grad_(name.removeprefix("0.") in trained)
    found = gradient(loss, model, torch.ones(1), "0")
    expected = fn(model(model.hidden).flatten(0, -2), model.other.flatten(0, -3))
    assert_near(seen[0], {name: x.unflatten(0, shape) for name, x in expected.items()})
    total(expected).backward()
    assert_near(found, {n: p.grad for n, p in model.named_parameters() if p.requires_grad})


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@on("eager", "blind", "staged", "aot_eager", "inductor")
def test_a_policy_s_loss_with_an_entropy(backend, precision):
    tolerances = {"atol": 1e-2, "rtol": 1e-2} if precision == "bf16" else {}
    assert is_fused(Model(), with_head(policy_loss), backend, precision=precision, **tolerances)


@on("eager", "aot_eager")
def test_lengths_that_change(backend):
    batches = [tokens(n, 3, 4) for n in (5, 8, 11, 4, 14)]
    before = graphs_compiled()
    assert is_fused(Model(), with_head(policy_loss), backend, batches=batches)
    assert graphs_compiled() - before <= 4  # the update, and the loss for two lengths and for any


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@on("eager", seldom=["aot_eager"])
def test_hugging_face_models(name, backend):
    def loss(model, batch):
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        return sf.Loss(policy_loss(logits, batch["labels"]), 1)

    assert is_fused(pretrained_kind(name)[0], loss, backend, "lm_head")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@on("eager", "aot_eager")
def test_a_teacher_that_the_loss_closes_over(mode, backend):
    teacher = Model().requires_grad_(mode is not torch.enable_grad)

    def loss(model, batch):
        with mode():
            wanted = logits_of(teacher, batch) / 2
        return sf.per_token(divergence, logits_of(model, batch), wanted).mean()

    assert is_fused(Model(), loss, backend, ["head", teacher.head])
    assert "forward" not in vars(teacher.head)


@on("staged", "recorded")
def test_a_teacher_in_inference_mode_compiles_without_a_fused_head(backend):
    def loss(model, batch):
        with torch.inference_mode():
            wanted = logits_of(teacher, batch)
        return sf.per_token(divergence, logits_of(model, batch), wanted).mean()

    teacher = Model()
    assert train(Model(), loss, backend, head=None).fallbacks == ()


@pytest.mark.parametrize("heads", [["a.head", "b.head"], ["a.head"], ["b.head"]])
@on("eager", "aot_eager")
def test_two_trained_heads(heads, backend):
    def loss(model, batch):
        pair = logits_of(model["a"], batch), logits_of(model["b"], batch)
        return sf.per_token(divergence, *pair).mean()

    assert is_fused(nn.ModuleDict({"a": Model(), "b": Model()}), loss, backend, heads)


@on("eager", "aot_eager")
def test_a_head_that_only_an_unused_result_reaches_gets_no_update(backend):
    def loss(model, batch):
        pair = logits_of(model["a"], batch), logits_of(model["b"], batch)
        return sf.per_token(lambda a, b: (a.logsumexp(-1), b.logsumexp(-1)), *pair)[0].mean()

    assert is_fused(
        nn.ModuleDict({"a": Model(), "b": Model()}), loss, backend, ["a.head", "b.head"]
    )


@pytest.mark.parametrize("frozen", [False, True])
@on("eager", "aot_eager")
def test_a_function_that_closes_over_trained_tensors(frozen, backend):
    def loss(model, batch):
        temperature = model.log_temperature.exp()

        def fn(x, y):
            x = x / temperature + model.value(x) * model.log_temperature
            return picked(x.log_softmax(-1), y) + x[:, 0]

        return sf.per_token(fn, logits_of(model, batch), batch["labels"]).mean()

    model = Model().requires_grad_(not frozen)
    model.log_temperature, model.value = nn.Parameter(torch.tensor(0.3)), nn.Linear(V, 1)
    assert is_fused(model, loss, backend)


@on("aot_eager")
def test_a_function_that_closes_over_numbers_which_change(backend):
    def loss(model, batch):
        def fn(x):
            return (x / batch["temperature"]).logsumexp(-1) / length

        length = batch["labels"].shape[1]
        return sf.Loss(sf.per_token(fn, logits_of(model, batch)).sum(), 1)

    batches = [{**tokens(n, 3), "temperature": n / 4} for n in (5, 6, 7, 6)]
    assert is_fused(Model(), loss, backend, batches=batches)


@on("eager", "aot_eager")
def test_a_function_that_writes_to_its_logits_and_turns_grad_off(backend):
    def fn(x):
        x /= 2
        with torch.no_grad():
            scale = x.abs().amax(-1)
        return x.logsumexp(-1) * scale, scale

    def loss(x, y):
        found, scale = sf.per_token(fn, x)
        assert not scale.requires_grad
        return found.mul_(scale).mean()

    assert is_fused(Model(), with_head(loss), backend)


@on("aot_eager")
def test_a_graph_break_in_the_function(backend):
    def fn(x):
        torch._dynamo.graph_break()
        return x.logsumexp(-1)

    with head_products() as rows:
        report = train(Model(), with_head(lambda x, y: sf.per_token(fn, x).mean()), backend)
    assert rows and report.fallbacks == ()


def test_a_tensor_from_inference_mode_among_the_others():
    def loss(x, y):
        with torch.inference_mode():
            old = picked(x.log_softmax(-1), y) / 2
        return sf.per_token(lambda x, old: (x.logsumexp(-1) - old).square(), x, old).mean()

    assert is_fused(Model(), with_head(loss), "eager")


def test_a_checkpoint_around_the_head_and_its_loss():
    def loss(model, batch):
        def tail(hidden):
            return policy_loss(model.head(hidden), batch["labels"])

        return sf.Loss(checkpoint(tail, model.embed(batch["input_ids"]), use_reentrant=False), 1)

    assert is_fused(Model(), loss, "eager")


def test_a_penalty_on_the_gradient():
    def loss(model, batch):
        total = policy_loss(logits_of(model, batch), batch["labels"])
        (slope,) = torch.autograd.grad(total, model.mix.weight, create_graph=True)
        return sf.Loss(total + slope.square().sum(), 1)

    train(Model(), loss, "eager")


@pytest.mark.parametrize("trims", [False, True])
def test_under_trimming_and_as_loss(trims):
    def loss(model, batch):
        return sf.Loss(policy_loss(logits_of(model, batch), batch["labels"]), len(batch["labels"]))

    model, batch = Model(), tokens(40, 3, 6, 38, 5)
    expected, grads = copy.deepcopy(model), sf.fuse_head(sf.grad(loss), "head")
    with head_products() as rows:
        sf.as_loss(sf.trim_padding(grads, MASKS, 80) if trims else grads)(model, batch)[
            0
        ].backward()
    (loss(expected, batch).total / 5).backward()
    assert_near(*[[p.grad for p in each.parameters()] for each in (model, expected)])
    assert 0 < max(rows) <= 2 * SLICE


def test_evaluation_computes_no_gradient():
    model, batch = Model(), tokens(5, 4)
    model.head.requires_grad_(False)
    loss = with_head(lambda x, y: sf.per_token(lambda x: x.logsumexp(-1), x).mean())
    step = sf.make_step(loss, optim.sgd(0.1), head="head")
    found = sf.evaluate(sf.eval_step(step.grads), step.init(model), [batch])
    assert found["loss"] == pytest.approx(loss(model, batch).total.item())


def changing_later(x, y):
    return sum([sf.per_token(lambda x: (x / t).logsumexp(-1), x).mean() for t in (1, 2)])  # noqa: B023


def writing_to_a_saved_tensor(x):
    return x.softmax(-1).mul_(2).square().sum(-1)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (changing_later, "bind a loop's variable"),
        (lambda x, y: sf.per_token(lambda x: F.dropout(x).sum(-1), x).sum(), "noise"),
        (
            lambda x, y: sf.per_token(lambda x: x.sum(-1) / len(x), x).sum(),
            "depends on the other tokens",
        ),
        (
            lambda x, y: sf.per_token(lambda x: (x - x.mean(0))[:, 0], x).sum(),
            "depends on the other",
        ),
        (lambda x, y: sf.per_token(lambda x: x.mean(), x), "a row for each token"),
        (lambda x, y: sf.per_token(lambda x, y: x.topk(1 + y.max() % 3)[1], x, y), "shape depends"),
    ],
)
def test_a_function_that_cannot_run_in_chunks_raises(loss, message):
    with pytest.raises(sf.LossError, match=message):
        gradient(with_head(loss), Model(), tokens(9, 9))


@on("eager", "aot_eager")
def test_a_count_over_the_tokens_raises_though_the_first_slices_have_no_label(backend):
    def fn(x, y):
        return F.cross_entropy(x, y, reduction="none") / (y >= 0).sum().clamp(min=1)

    with pytest.raises(sf.LossError, match="depends on the other tokens"):
        loss = with_head(lambda x, y: sf.per_token(fn, x, y).sum())
        train(Model(), loss, backend, batches=[tokens(30)])


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_write_to_a_saved_tensor_raises(checkpointed):
    def loss(x, y):
        run = functools.partial(sf.per_token, writing_to_a_saved_tensor, x)
        return (checkpoint(run, use_reentrant=False) if checkpointed else run()).sum()

    with pytest.raises((sf.LossError, RuntimeError), match=r"writes to a tensor|inplace operation"):
        gradient(with_head(loss), Model(), tokens(9, 9))


def own_gradient(x, y):
    return torch.autograd.grad(x.logsumexp(-1).sum(), x, create_graph=True)[0].square().sum(-1)


ODD = {
    "integers_at_first": lambda x, y: (
        y * 0 if (y < 0).all() else F.cross_entropy(x, y, reduction="none")
    ),
    "squeezed": lambda x, y: x.gather(-1, y.clamp(min=0)[:, None]).squeeze(),
    "vmap": lambda x, y: torch.vmap(lambda row: row.logsumexp(0))(x),
    "func_grad": lambda x, y: torch.func.grad(lambda x: x.logsumexp(-1).sum())(x).square().sum(-1),
    "own_gradient": own_gradient,
}


@pytest.mark.parametrize(
    ("name", "backend"), [*[(x, "eager") for x in ODD], ("vmap", "aot_eager")], indirect=["backend"]
)
def test_odd_functions(name, backend):
    loss = with_head(lambda x, y: sf.per_token(ODD[name], x, y).mean())
    assert is_fused(Model(), loss, backend, batches=[tokens(17), tokens(17)])


@on("blind")
def test_on_a_device_a_function_that_changes_raises_at_first_and_later_spoils_the_gradient(backend):
    def loss(x, y):
        return changing_later(x, y) if len(y) == 2 else x.logsumexp(-1).mean()

    grads = sf.fuse_head(sf.grad(with_head(loss)), "head")
    with pytest.raises(sf.LossError, match="ran it again"):
        grads(state := grads.init(Model()), tokens(9, 9))
    grads(state, tokens(9))
    assert any(x.isnan().any() for x in grads(state, tokens(9, 9)).sums.values())


def test_results_that_only_some_slices_differentiate():
    def fn(x, late):
        return x.logsumexp(-1), x[:, 0] * late if late.any() else x.new_zeros(len(x))

    def loss(x, y):
        first, second = sf.per_token(fn, x, torch.arange(y.numel()).view(y.shape) > 12)
        return (first + 3 * second).mean()

    model = Model()
    model.head.requires_grad_(False)
    assert is_fused(model, with_head(loss), "eager")


def test_slices_that_give_the_logits_no_gradient():
    def fn(x, late):
        return x.logsumexp(-1) * late if late.any() else x.new_zeros(len(x))

    def loss(x, y):
        return sf.per_token(fn, x, torch.arange(y.numel()).view(y.shape) > 12).mean()

    assert is_fused(Model(), with_head(loss), "eager")


@on("eager", "aot_eager")
def test_the_function_runs_under_the_caller_s_autocast(backend):
    def loss(x, y):
        found = sf.per_token(lambda x: x.float() @ table, x)
        return found.float().square().mean() * found.element_size()

    table = torch.randn(V, 2) / V
    assert is_fused(Model(), with_head(loss), backend, precision="bf16", atol=1e-3, rtol=2e-2)


@on("aot_eager")
def test_a_compiled_function_that_keeps_a_tensor_gets_all_tokens(backend):
    def loss(x, y):
        kept = []
        found = sf.per_token(lambda x: kept.append(x.flip(1)[:, 0]) or x.logsumexp(-1), x)
        return found.mean() + kept[0].sum() * 0

    with pytest.warns(sf.StepfnWarning, match="in full"):
        train(Model(), with_head(loss), backend)


def test_a_sample_that_needs_no_gradient_may_be_drawn():
    def loss(x, y):
        found, drawn = sf.per_token(lambda x: (x.logsumexp(-1), x.softmax(-1).multinomial(1)), x)
        assert drawn.shape == (*y.shape, 1)
        return found.mean()

    assert is_fused(Model(), with_head(loss), "eager")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((torch.zeros(2, 3, V), torch.zeros(2, 4)), r"\(2, 3\).*\(2, 4\)"),
        ((torch.zeros(2, V), 0.5), "functools.partial"),
        ((torch.zeros(V),), "classes"),
    ],
)
def test_arguments_that_do_not_fit(args, message):
    with pytest.raises(sf.ArgumentError, match=message):
        sf.per_token(lambda *args: args[0], *args)
