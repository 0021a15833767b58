"""Losses of several terms, against one plain backward pass over the whole batch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stepfn as sf
from stepfn import optim
from strategies import splits
from support import assert_near, dot, exhaustive, on, run, t, weight

MODEL = {"a": torch.tensor(0.5, dtype=torch.float64), "b": torch.tensor(-1.0, dtype=torch.float64)}


def sentences(lengths=(4, 1, 0, 3, 2), seed=0):
    x = torch.randn(len(lengths), 4, generator=torch.Generator().manual_seed(seed)).double()
    return {"x": x, "mask": torch.arange(4) < torch.tensor(lengths)[:, None]}


def counts(batch):
    return {"tokens": batch["mask"].sum(), "sentences": len(batch["x"])}


def sums(model, batch):
    """The second is not zero where there are no tokens, as a detector's is without boxes."""
    x, mask = batch["x"], batch["mask"]
    return (
        ((model["a"] * x).square() * mask).sum(),
        (model["b"] * x).exp().sum(),
        x.sum() * model["a"],
    )


def loss_fn(model, batch):
    nll, background, reward = sums(model, batch)
    terms = {
        "nll": sf.Term(nll, "tokens"),
        "background": sf.Term(background, "tokens", 0.1),
        "reward": sf.Term(reward, "sentences", coefficient=0.3),
    }
    return sf.Terms(terms, {"longest": sf.Max(batch["mask"].sum(1).max())})


def reference(batch):
    model = {name: value.clone().requires_grad_() for name, value in MODEL.items()}
    nll, background, reward = sums(model, batch)
    tokens, rows = batch["mask"].sum(), len(batch["x"])
    terms = {"nll": nll / tokens, "background": background / tokens, "reward": reward / rows}
    loss = terms["nll"] + 0.1 * terms["background"] + 0.3 * terms["reward"]
    loss.backward()
    longest = batch["mask"].sum(1).max()
    metrics = {"loss": loss, **terms, "tokens": tokens, "longest": longest}
    return {name: MODEL[name] - model[name].grad for name in model}, metrics


def build(inner=lambda grads: grads, microbatches=1, loss_fn=loss_fn, counts=counts):
    grads = sf.all_reduce(sf.accumulate(inner(sf.grad(loss_fn)), microbatches))
    return sf.skip_nonfinite(sf.optimize(sf.with_totals(grads, counts), optim.sgd(1.0)))


def check(step, given_batch, batch):
    params, expected = reference(batch)
    state, metrics = step(step.init(MODEL), given_batch)
    assert_near(state.params, params)
    assert_near({name: metrics[name] for name in expected}, expected)


@settings(max_examples=30)
@given(st.data())
def test_any_split_gives_the_whole_batchs_gradient(data):
    check(build(), data.draw(splits(sentences())), sentences())


@on("eager", "blind", "aot_eager", "staged", "recorded")
def test_every_backend(backend):
    step = sf.compile(build(microbatches=5), backend)
    state = step.init(MODEL)
    for seed in range(4):
        params, expected = reference(batch := sentences(seed=seed))
        new, metrics = step(state, batch)
        assert_near((new.params, metrics["loss"]), (params, expected["loss"]))


@pytest.mark.compile
@exhaustive
def test_under_a_users_own_compile():
    step = build(microbatches=2)
    compiled = torch.compile(lambda s, b: step(s, b), fullgraph=True, backend="aot_eager")
    assert_near(compiled(step.init(MODEL), sentences())[0].params, reference(sentences())[0])


def test_an_evaluation_does_not_depend_on_the_batch_size():
    step, batch = build(), sentences()
    rows = [{key: value[i : i + 1] for key, value in batch.items()} for i in range(5)]
    result = sf.evaluate(sf.eval_step(step.grads), step.init(MODEL), [*rows, None])
    for name, value in reference(batch)[1].items():
        assert result[name] == pytest.approx(value.item())


@on("eager", "blind")
def test_a_dropped_microbatch_leaves_every_denominator(backend):
    bad = sentences((4, 4))
    bad["x"][0, 0] = torch.nan
    check(build(sf.drop_nonfinite), sf.Microbatches([bad, sentences()]), sentences())


def test_an_example_that_does_not_fit_leaves_every_denominator():
    def hungry(model, batch):
        if batch["x"].max() > 50:
            raise torch.OutOfMemoryError
        return loss_fn(model, batch)

    batch = {key: torch.cat([value, value[:1] * 1]) for key, value in sentences().items()}
    batch["x"][-1], batch["mask"] = 99, batch["mask"].bool()
    check(build(lambda g: sf.split_on_oom(g, drop=True), loss_fn=hungry), batch, sentences())


def test_the_context_has_the_totals():
    def loss_fn(model, x, context):
        return sf.Loss(dot(model, x).total, len(x), {"seen": context.totals["values"]})

    step = build(microbatches=3, loss_fn=loss_fn, counts=lambda x: {"values": len(x)})
    _, metrics = step(step.init(weight()), t(1, 2, 3, 4))
    assert (metrics["seen"], metrics["values"]) == (4, 4)


def test_padding_adds_nothing_and_no_data_is_a_skip():
    def tokens_only(model, batch):
        return sf.Terms({"nll": sf.Term(sums(model, batch)[0], "tokens")})

    step = build(loss_fn=tokens_only, counts=lambda batch: {"tokens": batch["mask"].sum()})
    padding = {"x": torch.full((2, 4), torch.nan), "mask": torch.zeros(2, 4, dtype=torch.bool)}
    batches = [sentences(), sf.Microbatches([padding, sentences()]), padding, None]
    alone, padded, *empty = (step(step.init(MODEL), batch) for batch in batches)
    assert_near(padded[0].params, alone[0].params)
    assert all(metrics["skipped"] and metrics["loss"] == 0 for _, metrics in empty)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        (lambda b: {"tokens": b["mask"].sum()}, "per 'sentences', but the counts are"),
        (lambda b: {**counts(b), "tokens": b["mask"].sum(1).max()}, "must be a sum over"),
        (lambda b: dict.fromkeys(counts(b), b["mask"].sum()), "its counts are all zero"),
        (lambda b: {**counts(b), "nll": 1}, "both a count and a metric or term"),
        (lambda b: {"tokens": b["mask"]}, "must be one number"),
        (lambda b: {"tokens": -1}, "at least 0"),
        (lambda b: 3, "Return a dict of counts"),
    ],
)
def test_counts_that_would_give_a_wrong_gradient_are_refused(counts, message):
    step = build(microbatches=5, counts=counts)
    with pytest.raises(sf.LossError, match=message):
        step(step.init(MODEL), sentences())


@on("blind")
def test_on_a_device_they_spoil_the_loss(backend):
    step = build(microbatches=5, counts=lambda b: {"tokens": b["mask"].sum(), "sentences": 1})
    assert not run(step, step.init(MODEL), [sentences()])[1][0]["finite"]


def test_terms_need_with_totals_in_the_right_place():
    grads = sf.grad(loss_fn)
    with pytest.raises(sf.LossError, match="Add with_totals"):
        grads(grads.init(MODEL), sentences())
    for outer in (sf.accumulate, sf.all_reduce, sf.drop_nonfinite):
        with pytest.raises(sf.CompositionError, match=r"Swap them: with_totals\("):
            outer(sf.with_totals(grads, counts))
    with pytest.raises(sf.CompositionError, match="count each call separately"):
        sf.accumulate_calls(build(), 2)


def test_a_term_that_some_microbatches_lack_is_zero_there():
    def loss_fn(model, x):
        rare = {"rare": sf.Term(model["w"] * x[x > 4].sum(), "n")} if x.max() > 4 else {}
        return sf.Terms({"all": sf.Term(model["w"] * x.sum(), "n"), **rare}, {"loss/all": 0.5})

    step = build(microbatches=4, loss_fn=loss_fn, counts=lambda x: {"n": len(x)})
    result = sf.evaluate(sf.eval_step(step.grads), step.init(weight(1.0)), [t(1, 1, 1, 5)])
    assert (result["rare"], result["loss"]) == (1.25, 3.25)


def test_a_loss_that_is_not_the_sum_of_its_terms_is_reported_as_it_is():
    def penalised(inner, state, batch):
        grads = inner(state, batch)
        return grads.replace(total=grads.total + 10 * grads.weight)

    step = sf.eval_step(sf.wrap(build().grads, penalised))
    expected = reference(sentences())[1]["loss"].item() + 10
    assert sf.evaluate(step, step.init(MODEL), [sentences()])["loss"] == pytest.approx(expected)
    step = sf.eval_step(sf.grad(lambda m, x: sf.Loss(m["w"] * 3, 1, {"a": 7, "loss/a": 0.5})))
    assert sf.evaluate(step, step.init(weight(1.0)), [t(1)])["loss"] == 3


def test_what_overflows_only_under_the_new_denominators_is_dropped_too():
    def loss_fn(model, batch):
        return sf.Terms({"out": sf.Term(model(batch["x"]).float().sum(), "rows")})

    def counts(batch):
        return {"rows": len(batch["x"]), "tokens": batch["tokens"].sum()}

    # The objective of a part is its output times (all counts / its counts) / (all rows).
    rows = [(torch.nan, 0), (50_000, 9), (1, 29)]
    parts = [{"x": t(x)[None], "tokens": torch.tensor([n])} for x, n in rows]
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    step = build(lambda g: sf.drop_nonfinite(sf.precision(g, "fp16", 0.8)), 1, loss_fn, counts)
    state, metrics = step(step.init(model), sf.Microbatches(parts))
    assert (metrics["dropped"], metrics["overflows"], metrics["rows"]) == (2, 1, 1)
    assert state.params["weight"].item() == pytest.approx(-1, rel=1e-3)


def test_terms_are_not_clipped_per_example():
    step = build(lambda grads: sf.clip_per_example(grads, 1.0))
    with pytest.raises(sf.CompositionError, match="no loss of its own"):
        step(step.init(MODEL), sentences())
