"""`fuse_head` on kinds of heads and models, and what it says if it cannot fuse one."""

import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepfn as sf
from heads import V, flat, head_products, is_fused, small_chunks, train, with_head  # noqa: F401
from padded import Model, causal_loss, loss_fn, pretrained_kind, tokens
from stepfn import optim
from support import assert_holds, assert_near, library, on, plain_loop, run


def bare(model, batch):
    return flat(model(batch["input_ids"], batch["attention_mask"]), batch["labels"])


def with_a_break_before_the_head(model, batch):
    hidden = model.embed(batch["input_ids"])
    torch._dynamo.graph_break()
    return flat(model.head(hidden.tanh()), batch["labels"])


def with_a_break_after_it(model, batch):
    logits = model(batch["input_ids"], batch["attention_mask"])
    torch._dynamo.graph_break()
    return flat(logits[:, 1:].float(), batch["labels"][:, 1:]) * logits.shape[1]


@pytest.mark.parametrize("loss", [with_a_break_before_the_head, with_a_break_after_it])
@on("aot_eager")
def test_a_loss_with_a_graph_break_is_fused_and_counts_by_its_labels(loss, backend):
    model, batches = Model(), [tokens(6, 2, 3, 3) for _ in range(3)]
    step = sf.compile(sf.make_step(loss, optim.sgd(0.1), head="head", microbatches=2), backend)
    with head_products() as rows:
        state, _ = run(step, step.init(model), batches)
    assert_holds(state, plain_loop(model, loss, batches, lambda p: torch.optim.SGD(p, 0.1))[0])
    assert rows and (report := sf.compile_report(step)).fallbacks == ()
    assert "torch_private" not in str(report)


@pytest.mark.compile
def test_logits_that_go_into_a_function_which_the_user_has_compiled():
    assert is_fused(Model(), with_head(torch.compile(flat, backend="aot_eager")), "eager")


@pytest.mark.compile
def test_a_head_inside_a_function_which_the_user_has_compiled():
    def loss(logits, labels):
        return sf.per_token(lambda x: x.logsumexp(-1), logits).mean()

    compiled = torch.compile(with_head(loss), backend="aot_eager", fullgraph=True)
    with pytest.warns(sf.StepfnWarning, match="torch.compile of its own"):
        train(Model(), compiled, "eager")


@pytest.mark.parametrize("kind", ["no_bias", "tied", "frozen_head", "only_head"])
def test_kinds_of_head(kind):
    model = Model(bias=kind != "no_bias", tied=kind == "tied")
    model.requires_grad_(kind != "only_head").head.requires_grad_(kind != "frozen_head")
    assert is_fused(model, loss_fn, "eager")


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "eager") for name in ("gpt2", "llama", "gemma2", "distilbert", "bart")]
    + [("gpt2", "aot_eager"), ("llama", "staged")],
    indirect=["backend"],
)
def test_hugging_face_models(name, backend):
    model, head, loss = pretrained_kind(name)
    assert is_fused(model, loss, backend, head)


@pytest.mark.parametrize(
    ("kind", "dora"),
    [("target_modules", False), ("target_modules", True), ("modules_to_save", False)],
)
@on("eager", seldom=["aot_eager"])
def test_a_head_that_peft_has_wrapped(kind, dora, backend):
    peft, options = library("peft"), {"target_modules": ["q_proj"], "init_lora_weights": False}
    options[kind] = [*options.get(kind, []), "lm_head"]
    model = peft.get_peft_model(
        pretrained_kind("llama")[0], peft.LoraConfig(r=2, use_dora=dora, **options)
    )
    assert is_fused(model.train(), causal_loss, backend, "lm_head")


def test_an_adapter_that_makes_logits_of_its_own_warns():
    peft = library("peft")
    config = peft.LoHaConfig(r=2, target_modules=["lm_head"])
    model = peft.get_peft_model(pretrained_kind("llama")[0], config)
    with pytest.warns(sf.StepfnWarning, match=r"in full.*peft"):
        train(model.train(), causal_loss, "eager", "lm_head")


@on("eager", "aot_eager")
def test_a_head_with_a_hook_of_accelerate_s(backend):
    hooks, model = library("accelerate.hooks"), Model()
    hooks.add_hook_to_module(model.head, hooks.AlignDevicesHook("cpu", io_same_device=True))
    before = dict(vars(model.head))
    with head_products() as rows:
        assert train(model, loss_fn, backend).fallbacks == ()
        sf.as_loss(sf.fuse_head(sf.grad(loss_fn), "head"))(model, tokens(3, 4))
    assert rows and vars(model.head)["_old_forward"] is before["_old_forward"]


def test_the_head_s_input_may_be_written_to_afterwards():
    def loss(model, batch):
        hidden = model.embed(batch["input_ids"]) * 2
        logits = model.head(hidden)
        return flat(logits, batch["labels"]) + hidden.mul_(3).mean() * flat(logits, batch["labels"])

    model = Model()
    model.head.requires_grad_(False)
    assert is_fused(model, loss, "eager")


def test_a_sum_of_two_calls_has_the_values_from_before_a_write():
    def loss(model, batch):
        hidden = model.embed(batch["input_ids"])
        first, second = model.head(hidden), model.head(hidden.cos())
        both = first + second
        second.mul_(3)
        return flat(both.flip(0), batch["labels"])

    with pytest.warns(sf.StepfnWarning, match="mul_ reads them"):
        train(Model(), loss, "eager")


def test_a_forward_hook_sees_and_changes_the_logits():
    model = Model()
    model.head.register_forward_hook(lambda _, __, logits: logits * 3)
    assert is_fused(model, loss_fn, "eager")


@pytest.mark.parametrize("given", ["spare", "the module"])
@on("eager", "aot_eager")
def test_a_head_that_is_never_called_warns_once(given, backend):
    model = Model()
    model.spare = nn.Linear(8, V)
    head = model.head if given == "the module" else given
    step = sf.compile(sf.make_step(loss_fn, optim.sgd(0.1), head=["head", head]), backend)
    with pytest.warns(sf.StepfnWarning, match="did not call ('spare'|the Linear)") as caught:
        run(step, step.init(model), [None, tokens(3, 4), tokens(3, 4)])
    assert len(caught) == 1


def test_a_head_that_a_later_batch_leaves_out_gives_no_warning():
    def loss(model, batch):
        return loss_fn(model, batch) if len(batch["labels"]) > 1 else model.mix.weight.sum()

    assert is_fused(Model(), loss, "eager", batches=[tokens(4, 3), tokens(3)])


@on("eager", "aot_eager")
def test_logits_that_are_detached_and_kept_have_the_values_of_their_step(backend):
    def loss(logits, labels):
        kept.append(logits.detach()[:, 1:])
        return flat(logits, labels)

    kept, model, batch = [], Model(), tokens(4, 3)
    with pytest.warns(sf.StepfnWarning, match="in full"):
        train(model, with_head(loss), backend, batches=[batch] * 3)
    assert len(kept) == 6
    for found, expected in zip(kept[:3], kept[3:], strict=True):
        torch.testing.assert_close(found, expected)


def test_logits_that_are_read_after_an_update_raise():
    kept, model = [], Model()
    loss = with_head(lambda x, y: kept.append(x) or flat(x, y))
    step = sf.compile(sf.make_step(loss, optim.adamw(), head="head"), "eager", donate=True)
    run(step, step.init(model), [tokens(4, 3)] * 3)
    for read in (torch.flatten, lambda x: x.argmax(-1), lambda x: sf.per_token(torch.exp, x)):
        with pytest.raises(sf.LossError, match="detach"):
            read(kept[-1])


def test_logits_as_a_metric_are_a_plain_tensor():
    def loss(model, batch):
        logits = model(batch["input_ids"], batch["attention_mask"])
        return sf.Loss(flat(logits, batch["labels"]), 1, {"logits": sf.Concat(logits)})

    model, batch, step = Model(), tokens(4, 3), sf.make_step(loss, optim.sgd(1.0), head="head")
    with pytest.warns(sf.StepfnWarning, match="in full"):
        found = step(step.init(model), batch)[1]["logits"]
    assert type(found) is torch.Tensor
    assert_near(found, model(batch["input_ids"], batch["attention_mask"]))


@pytest.mark.compile
@pytest.mark.new_dynamo
def test_a_step_under_the_user_s_own_compile_warns():
    step, batch = sf.make_step(loss_fn, optim.sgd(0.1), head="head"), tokens(4, 3)
    state = step.init(Model())
    with pytest.warns(sf.StepfnWarning, match="your own torch.compile"):
        found = torch.compile(step, backend="aot_eager", fullgraph=True)(state, batch)
    assert_near(found, step(state, batch))


def test_a_loss_may_generate():
    def loss(model, batch):
        options = {"max_new_tokens": 2, "use_cache": True, "repetition_penalty": 1.1}
        ids = model.generate(batch["input_ids"][:, :2], **options)
        return model(ids, labels=ids).loss

    assert is_fused(pretrained_kind("llama")[0], loss, "eager", "lm_head")


def test_a_quantized_head_warns():
    quantization, model = library("torchao.quantization"), Model()
    model.head.requires_grad_(False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quantization.quantize_(model.head, quantization.Int8WeightOnlyConfig())
    grads = sf.fuse_head(sf.grad(lambda m, b: loss_fn(m, b).total + m.mix.bias.sum()), "head")
    with pytest.warns(sf.StepfnWarning, match="quantized"):
        grads(grads.init(model), tokens(3, 4))


def test_a_batch_without_labels_is_an_empty_step():
    batch = tokens(3, 3)
    batch["labels"][:] = -100
    model, head, loss = pretrained_kind("llama")
    step = sf.make_step(loss, optim.sgd(1.0), head=head)
    state, metrics = step(step.init(model), batch)
    assert_holds(state, model)
    assert metrics["weight"] == 0 and metrics["loss"] == 0


def test_a_penalty_on_the_gradient():
    def loss(model, batch):
        total = loss_fn(model, batch).total
        (slope,) = torch.autograd.grad(total, model.mix.weight, create_graph=True)
        return sf.Loss(total + slope.square().sum(), 10)

    train(Model(), loss, "eager")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_head(reentrant):
    def loss(model, batch):
        hidden = model.embed(batch["input_ids"])
        return sf.Loss(
            flat(checkpoint(model.head, hidden, use_reentrant=reentrant), batch["labels"]), 1
        )

    with pytest.warns(match="custom autograd function") if reentrant else nullcontext():
        train(Model(), loss, "eager")


def test_evaluation_and_transforms():
    model, batch = Model(), tokens(5, 4)
    step, loss = sf.make_step(loss_fn, optim.sgd(0.1), head="head"), loss_fn(model, batch)
    found = sf.evaluate(sf.eval_step(step.grads), state := step.init(model), [batch])
    assert found["loss"] == pytest.approx((loss.total / loss.weight).item())
    with pytest.warns(sf.StepfnWarning, match="in full.*vmap"):
        stacked, _ = sf.vmap(step)(sf.stack([state, state]), batch)
    assert_near(sf.unstack(stacked)[1].params, step(state, batch)[0].params)
    assert "forward" not in vars(sf.to_module(state).head)


def test_a_bare_mean_counts_by_its_labels():
    step = sf.make_step(bare, optim.sgd(0.1), head="head", microbatches=2)
    model, batch = Model(), tokens(6, 2)
    expected, _ = plain_loop(model, bare, [batch], lambda p: torch.optim.SGD(p, 0.1))
    assert_holds(step(step.init(model), batch)[0], expected)


@pytest.mark.parametrize("name", ["lm_head", "embed"])
def test_the_head_must_be_a_linear_layer(name):
    with pytest.raises(sf.ArgumentError, match=r"no nn.Linear.*\['mix', 'head'\]"):
        sf.fuse_head(sf.grad(loss_fn), name).init(Model())


def test_a_linear_layer_with_its_own_forward_is_refused_with_a_remedy_that_works():
    class Scaled(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight * 2, self.bias)

    class Around(nn.Sequential):
        def forward(self, x):
            return self[0](x) * 2

    model = Model()
    model.head = Scaled(8, V)
    with pytest.raises(sf.ArgumentError, match="a module that calls a plain"):
        sf.fuse_head(sf.grad(loss_fn), "head").init(model)
    model.head = Around(nn.Linear(8, V))
    assert is_fused(model, loss_fn, "eager")
