"""How metrics merge, over microbatches and over a pass."""

import math

import pytest
import torch
from torch import nn

import stepfn as sf
from stepfn import optim
from support import dot, mse, on, run, t, weight
from zoo import mlp, pairs


def loss_fn(model, x):
    """A NaN marks padding."""
    real = x == x
    metrics = {
        "mean": x.mean(),
        "sum": sf.Sum(x.sum()),
        "signs": sf.Sum(torch.stack([(x < 0).sum(), (x > 0).sum()])),
        "max": sf.Max(x.max()),
        "positive": sf.Mean((x * (x > 0)).sum() / (x > 0).any(), (x > 0).sum()),
    }
    return sf.Loss(dot(model, x).total, real.sum(), metrics)


PARTS = [t(-5), t(torch.nan, torch.nan), t(-1, 3, 7), None]
MERGED = {"mean": 1, "sum": 4, "signs": [2, 2], "max": 7, "positive": 5, "weight": 4}


def numbers(metrics, names):
    return {name: metrics[name].tolist() for name in names}


@on("eager", "blind", "staged", "recorded", seldom=["aot_eager"])
def test_each_rule_over_microbatches_and_over_a_pass(backend):
    step = sf.make_step(loss_fn, optim.sgd(0.1))
    state = step.init(weight())
    _, history = run(sf.compile(step, backend), state, [sf.Microbatches(PARTS)] * 4)
    assert numbers(history[-1], MERGED) == MERGED
    assert history[-1]["signs"].dtype == torch.int64
    result = sf.evaluate(sf.compile(sf.eval_step(step.grads), backend), state, PARTS * 4)
    assert result == {**MERGED, "sum": 16, "signs": [8, 8], "weight": 16, "loss": 0}


@pytest.mark.slow
def test_each_rule_under_torch_func():
    step = sf.make_step(loss_fn, optim.sgd(0.1))
    compiled = torch.compile(lambda s, b: step(s, b), fullgraph=True, backend="aot_eager")
    assert numbers(compiled(step.init(weight()), sf.Microbatches(PARTS))[1], MERGED) == MERGED


def test_a_max_below_zero_and_a_nan():
    grads = sf.accumulate(sf.grad(lambda m, x: sf.Loss(m["w"] * 1, x[0], {"max": sf.Max(x[1])})))
    state, parts = grads.init(weight()), [t(0, torch.nan), t(1, -3), t(0, -2)]
    assert grads(state, sf.Microbatches(parts)).metrics["max"] == -2
    assert grads(state, sf.Microbatches([*parts, t(1, torch.nan)])).metrics["max"].isnan()


def test_counts_stay_exact_over_a_long_pass():
    grads = sf.grad(
        lambda m, x: sf.Loss(m["w"] * 1, 1, {"n": sf.Sum(2**40 + 1), "x": sf.Concat(x)})
    )
    result = sf.evaluate(sf.eval_step(grads), grads.init(weight()), torch.arange(600).split(1))
    assert (result["n"], result["x"]) == (600 * (2**40 + 1), list(range(600)))


def keeping(pad):
    def loss_fn(model, ids):
        return sf.Loss(model["w"] * 1, (ids > 0).sum(), {"ids": sf.Concat(ids, pad)})

    return sf.accumulate(sf.grad(loss_fn))


@on("eager", "blind", "aot_eager")
def test_concat_keeps_rows_of_uneven_length_in_order(backend):
    parts = [torch.tensor(rows) for rows in ([[1, 2]], [[0, 0, 0]], [[3, 4, 5], [6, 7, 8]], [[9]])]
    step = sf.compile(sf.eval_step(keeping(-1)), backend)
    state, expected = (
        step.init(weight()),
        [[1, 2, -1], [0, 0, 0], [3, 4, 5], [6, 7, 8], [9, -1, -1]],
    )
    assert step(state, sf.Microbatches(parts))[1]["ids"].tolist() == expected
    assert sf.evaluate(step, state, parts)["ids"] == expected
    with pytest.raises(sf.LossError, match=r"Concat\(rows, pad=...\)"):
        keeping(None)(state, sf.Microbatches(parts))


def test_a_key_that_some_parts_lack():
    def loss_fn(model, x):
        rare = {"mean": x.mean(), "sum": sf.Sum(1), "rows": sf.Concat(x)} if len(x) == 1 else {}
        return sf.Loss(dot(model, x).total, len(x), rare)

    grads, parts = sf.accumulate(sf.grad(loss_fn)), [t(5, 5), t(1), t(3)]
    state, expected = grads.init(weight()), {"mean": 2, "sum": 2, "rows": [1, 3]}
    assert numbers(grads(state, sf.Microbatches(parts)).metrics, expected) == expected
    batches = [sf.Microbatches(parts[:2]), parts[2], parts[0]]
    assert sf.evaluate(sf.eval_step(grads), state, batches).items() >= expected.items()


def test_one_name_cannot_have_two_rules():
    def loss_fn(model, x):
        return sf.Loss(dot(model, x).total, 1, {"x": sf.Sum(1) if x[0] else sf.Max(1)})

    grads = sf.accumulate(sf.grad(loss_fn), 2)
    with pytest.raises(sf.LossError, match="is a Sum in one part of the batch, and a Max"):
        grads(grads.init(weight()), t(1, 0))


def test_rules_survive_wraps_at_both_levels():
    def double(inner, state, batch):
        grads = inner(state, batch)
        more = {"sum": 2 * grads.metrics["sum"], "calls": sf.Sum(1)}
        return grads.replace(metrics={**grads.metrics, **more})

    def rename(inner, state, batch):
        state, metrics = inner(state, batch)
        return state, {**metrics, "top": metrics["max"], "steps": sf.Sum(1)}

    step = sf.wrap(sf.eval_step(sf.accumulate(sf.wrap(sf.grad(loss_fn), double))), rename)
    result = sf.evaluate(step, step.init(weight()), [sf.Microbatches(PARTS[:3]), t(1)])
    assert [result[key] for key in ("sum", "calls", "top", "signs", "steps")] == [
        10,
        4,
        7,
        [2, 3],
        2,
    ]


def test_a_wrap_that_takes_a_parts_weight_away_takes_all_of_it():
    def only_long(inner, state, batch):
        grads = inner(state, batch)
        return grads if len(batch) > 1 else grads.replace(weight=0)

    grads = sf.accumulate(sf.wrap(sf.grad(loss_fn), only_long))
    result = grads(grads.init(weight(1.0)), sf.Microbatches([t(9), t(1, 3)]))
    assert (result.sums["w"], result.total, result.weight) == (4, 4, 2)
    metrics = result.metrics
    assert (metrics["mean"], metrics["sum"], metrics["max"]) == (2, 4, 3)


@on("eager", "recorded")
def test_derived_values_come_from_the_merged_totals(backend):
    def scores(metrics):
        negative, positive = metrics["signs"]
        return {"perplexity": metrics["loss"].exp(), "ratio": positive / (negative + positive)}

    step = sf.derive(sf.eval_step(sf.grad(loss_fn)), scores)
    step = sf.compile(sf.derive(step, lambda m: {"bits": m["perplexity"].log2()}), backend)
    result = sf.evaluate(step, step.init(weight(1.0)), [t(-4), None, t(-1, 2, 7)] * 4)
    assert result["perplexity"] == pytest.approx(math.e)
    assert result["bits"] == pytest.approx(1 / math.log(2))
    assert result["ratio"] == 0.5


@pytest.mark.parametrize(
    ("fn", "error"),
    [(lambda m: m["typo"], sf.CompositionError), (lambda m: m["loss"], sf.CompositionError)],
)
def test_a_fault_in_a_derivation_costs_no_state(fn, error):
    step = sf.compile(sf.derive(sf.make_step(dot, optim.sgd(1.0)), fn), "eager", donate=True)
    state = step.init(weight())
    with pytest.raises(error):
        step(state, t(1))
    assert state.params["w"] == 0


def test_norms_per_parameter(backend):
    model, batch = mlp(nn.Tanh()), pairs()
    step = sf.report_norms(sf.make_step(mse, optim.sgd(0.5), clip=0.01, microbatches=2))
    step = sf.compile(step, backend, donate=True)
    _, (metrics, skipped) = run(step, step.init(model), [batch, (batch[0] / 0, batch[1])])
    mse(model, batch).backward()
    shrink = 0.01 / torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    for name, param in model.named_parameters():
        update = -0.5 * shrink * param.grad
        found = [metrics[f"{kind}_norm/{name}"] for kind in ("grad", "update", "param")]
        torch.testing.assert_close(found, [x.norm() for x in (param.grad, update, param + update)])
        assert skipped[f"update_norm/{name}"] == 0


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_mean_keeps_a_total_that_has_no_weight_beside_it(microbatches):
    def loss_fn(model, x):
        return sf.Loss(dot(model, x).total, len(x), {"mean": sf.Mean(x.sum(), (x > 0).sum())})

    grads = sf.accumulate(sf.grad(loss_fn), microbatches)
    assert grads(grads.init(weight()), t(-2, 4)).metrics["mean"] == 2


def detection(model, batch):
    """An image without boxes has no weight, but it has predictions."""
    boxes, ids = batch
    metrics = {"ids": sf.Concat(ids), "images": sf.Sum(len(ids)), "last": sf.Max(ids.max())}
    metrics["id"] = sf.Mean(ids.sum(), len(ids))
    return sf.Loss(dot(model, boxes).total, boxes.sum(), metrics)


def doubled_weight(inner, state, batch):
    grads = inner(state, batch)
    return grads.replace(weight=2 * grads.weight)


@pytest.mark.parametrize(("batches", "microbatches"), [(1, 1), (2, 1), (1, 2), (4, 1)])
@pytest.mark.parametrize("around", [lambda grads: grads, lambda g: sf.wrap(g, doubled_weight)])
@on("eager", "blind")
def test_a_part_of_weight_zero_keeps_its_predictions(batches, microbatches, around, backend):
    step = sf.eval_step(sf.accumulate(around(sf.grad(detection)), microbatches))
    data = sf.split((torch.tensor([1, 5, 0, 0]), torch.arange(4)), batches)
    result = sf.evaluate(sf.compile(step, backend), step.init(weight()), data)
    assert [result[name] for name in ("ids", "images", "last", "id")] == [[0, 1, 2, 3], 4, 3, 1.5]


COPIES = {
    "detach": torch.Tensor.detach,
    "to": lambda x: x.to("cpu", copy=True),
    "tolist": torch.Tensor.tolist,
}
UNEVEN = [(torch.tensor([1]), torch.tensor([9])), (torch.tensor([5, 7, 2]), torch.arange(3))]


@pytest.mark.parametrize(
    ("copy", "backend"),
    [*((name, "eager") for name in COPIES), ("detach", "recorded")],
    indirect=["backend"],
)
def test_a_metric_that_a_wrap_copies_keeps_its_rule(copy, backend):
    def copied(inner, state, batch):
        state, metrics = inner(state, batch)
        own = {name: COPIES[copy](x) for name, x in metrics.items() if name != "weight"}
        return state, {**metrics, **own}

    step = sf.derive(sf.eval_step(sf.grad(detection)), lambda m: {"square": m["id"] ** 2})
    result = sf.evaluate(sf.compile(sf.wrap(step, copied), backend), step.init(weight()), UNEVEN)
    found = [result[name] for name in ("ids", "images", "last", "id", "square")]
    assert found == [[9, 0, 1, 2], 4, 9, 3, 9]


def test_a_metric_that_is_copied_for_a_logger_keeps_its_rule():
    step, records = sf.make_step(detection, optim.sgd(0.0)), []
    state = step.init(weight())
    with sf.loop.Logger(records.append) as log:
        for batch in UNEVEN:
            state, metrics = step(state, batch)
            log(state, {name: value.clone() for name, value in metrics.items()})
    assert [records[0][name] for name in ("images", "last", "id")] == [4, 9, 3]


def test_a_count_that_a_wrap_turns_into_a_fraction_is_not_rounded():
    def share(inner, state, batch):
        state, metrics = inner(state, batch)
        return state, {**metrics, "images": metrics["images"].item() / 16}

    step = sf.wrap(sf.eval_step(sf.grad(detection)), share)
    assert sf.evaluate(step, step.init(weight()), UNEVEN)["images"] == 0.25


def counting(name):
    def loss_fn(w, x):
        return sf.Loss(w * x.sum(), len(x), {name: sf.Sum(len(x)), "x": sf.Mean(x.sum(), 1)})

    return sf.make_step(loss_fn, sf.optim.sgd(0.0))


@pytest.mark.parametrize("copy", [torch.Tensor.detach, torch.Tensor.clone, torch.Tensor.item])
def test_a_copy_of_a_metric_has_the_rule_of_its_name(copy):
    step, records = counting("rows"), []
    state = step.init(torch.ones(()))
    with sf.loop.Logger(records.append) as log:
        for x in (torch.ones(1), torch.ones(3)):
            state, metrics = step(state, x)
            log(state, {**metrics, "rows": copy(metrics["rows"]), "x": copy(metrics["x"])})
    assert (records[0]["rows"], records[0]["x"]) == (4, 2)


def test_a_metric_keeps_its_rule_and_its_weight_beside_any_state():
    def loss_fn(w, x):
        return sf.Loss(w * x.sum(), len(x), {"rows": sf.Sum(len(x)), "x": x.mean()})

    step, records = sf.make_step(loss_fn, sf.optim.sgd(0.0)), []
    evaluation, state = sf.eval_step(step.grads), step.init(torch.ones(()))
    with sf.loop.Logger(records.append) as log:
        for x in (torch.ones(1), torch.zeros(3)):
            state, metrics = step(state, x)
            state, _ = evaluation(state, torch.ones(100))
            other = evaluation(step.init(torch.ones(())), torch.ones(5))[1]
            log(state, {**metrics, "other/rows": other["rows"]})
    assert (records[0]["rows"], records[0]["x"], records[0]["other/rows"]) == (4, 0.25, 10)


def test_metrics_are_saved_as_plain_tensors(tmp_path):
    step = sf.derive(counting("rows"), lambda metrics: {"twice": 2 * metrics["rows"]})
    _, metrics = step(step.init(torch.ones(())), torch.ones(3))
    torch.save(metrics, tmp_path / "metrics.pt")
    torch.testing.assert_close(torch.load(tmp_path / "metrics.pt", weights_only=True), metrics)


def test_a_rule_outlasts_a_users_own_compile():
    plain, records = counting("rows"), []
    step, state = torch.compile(plain, backend="eager"), plain.init(torch.ones(()))
    with sf.loop.Logger(records.append) as log:
        for _ in range(2):
            state, metrics = step(state, torch.ones(3))
            log(state, metrics)
    assert records[0]["rows"] == 6
