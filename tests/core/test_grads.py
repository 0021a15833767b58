"""`split`, `fold_in`, `Grads.merge` and `Grads.replace(extras=...)`."""

import pytest
import torch

import stepfn as sf
from stepfn import optim
from support import assert_same, dot, on, run, t, values, weight

SGD = optim.sgd(1.0)


def test_split_gives_what_accumulate_hands_on():
    mask = sf.Shared(torch.ones(2))
    batch = {"x": torch.arange(5), "text": list("abcde"), "mask": mask}
    parts = sf.split(batch, 3)
    assert [part["x"].tolist() for part in parts] == [[0, 1], [2, 3], [4]]
    assert [part["text"] for part in parts] == [["a", "b"], ["c", "d"], ["e"]]
    assert all(part["mask"] is mask for part in parts)
    assert len(sf.split(batch, 9)) == 5 and sf.split(batch, 1)[0] is batch
    assert sf.split(sf.Microbatches(["a", "b", "c"]), 2) == ["a", "b", "c"]
    assert sf.split(None, 2) == sf.split(sf.Microbatches([]), 2) == [None]
    with pytest.raises(sf.ArgumentError, match="parts"):
        sf.split(batch, 0)


def noise(model, x):
    return (model["w"] * torch.rand(())).sum()


def test_each_tag_gives_other_random_numbers():
    grads = sf.accumulate(sf.grad(noise))
    state = grads.init(weight())
    folded = [state.fold_in(tag) for tag in (0, 1, "1")]
    states = [state, *folded, folded[1].fold_in(0), folded[0].fold_in(1)]
    for batch in (t(0), sf.Microbatches([None, t(0)])):
        drawn = [grads(state, batch).mean()["w"].item() for state in states]
        assert drawn == [grads(state, batch).mean()["w"].item() for state in states]
        assert len(set(drawn)) == len(states)
    with sf.seeded(state, "a"):
        plain = torch.rand(())
    with sf.seeded(folded[0], "a"):
        assert torch.rand(()) != plain
    with pytest.raises(sf.ArgumentError, match="tag"):
        state.fold_in(0.5)


@on("eager", "aot_eager")
def test_a_tag_lasts_for_one_call_and_all_inside_it(backend):
    def second_of_two(inner, state, batch):
        return inner(inner(state, batch)[0], batch)

    step = sf.compile(sf.wrap(sf.optimize(sf.grad(noise), SGD), second_of_two), backend)
    state = step.init(weight())
    (plain, a), (tagged, b) = step(state, t(0)), step(state.fold_in(7), t(0))
    assert a["grad_norm"] != b["grad_norm"] and torch.equal(plain.rng, tagged.rng)
    assert step(plain, t(0))[1]["grad_norm"] == step(tagged, t(0))[1]["grad_norm"]


def either(model, x):
    name = "a" if len(x) == 1 else "b"
    metrics = {"mean": x.mean(), "most": sf.Max(x.max()), "rows": sf.Concat(x)}
    return sf.Loss((model[name] * x).sum(), len(x), metrics)


@on("eager", "blind")
def test_merge_adds_up_and_changes_neither_part(backend):
    grads = sf.precision(sf.grad(either), "fp32", loss_scale=8)
    state = grads.init({name: torch.ones(()) for name in "abc"})
    first, later = grads(state, t(8)), grads(state, t(1, 1, 2))
    before = values([(part.sums, part.total, part.metrics) for part in (first, later)])
    merged = first.merge(later).merge(grads(state, None))
    assert merged.sums == {"a": 8, "b": 4, "c": 0}
    assert merged.used == {"a": True, "b": True, "c": False}
    assert (merged.total, merged.weight) == (12, 4)
    assert_same(merged.metrics, {"mean": t(3)[0], "most": t(8)[0], "rows": t(8, 1, 1, 2)})
    assert_same(values([(part.sums, part.total, part.metrics) for part in (first, later)]), before)


@on("eager", "blind")
def test_a_part_of_weight_zero_adds_nothing_even_if_it_is_nan(backend):
    grads = sf.grad(lambda model, x: sf.Loss((model["w"] * x).sum(), x.isfinite().sum()))
    state = grads.init(weight())
    merged = grads(state, t(torch.nan)).merge(grads(state, t(3)))
    assert merged.mean()["w"] == 3 and merged.total == 0


def test_merge_refuses_what_would_be_wrong():
    grads = sf.grad(dot)
    first = grads(grads.init(weight()), t(1))
    for other in (None, grads(grads.init({"w": t(1, 2)}), t(1))):
        with pytest.raises(sf.ArgumentError, match="another part"):
            first.merge(other)
    first.sums["w"].mul_(2)
    with pytest.raises(sf.CompositionError, match=r"replace\(sums"):
        first.merge(grads(grads.init(weight()), t(1)))


def test_gradients_that_a_layer_keeps_are_not_written_over():
    kept = []

    def keep(inner, state, batch):
        kept.append(inner(state, batch))
        return kept[-1]

    step = sf.optimize(sf.accumulate(sf.wrap(sf.grad(dot), keep), 2), optim.adam())
    step(step.init(weight()), t(1, 2, 3, 4))
    assert [grads.sums["w"] for grads in kept] == [3, 7]


def tally(grads, name="seen", value=lambda old, x: old + x.sum()):
    def add(inner, state, x):
        return inner(state, x).replace(extras={name: value(state.extras.get(name, 0), x)})

    return sf.wrap(grads, add, init=lambda state: state.with_extra("seen", torch.zeros(())))


def test_a_slot_follows_the_microbatches_that_count(backend):
    grads = sf.accumulate(sf.drop_nonfinite(tally(sf.grad(dot))), 3)
    step = sf.skip_if(sf.optimize(grads, SGD), lambda metrics: metrics["grad_norm"] > 50)
    step = sf.compile(step, backend, donate=True)
    state, _ = run(step, step.init(weight()), [t(1, torch.nan, 2), t(100, 100, 100), t(4, 8, 16)])
    assert state.extras["seen"] == 31
    state, _ = sf.eval_step(grads)(state, t(1, 1, 1))
    assert state.extras["seen"] == 31


def test_two_layers_keep_each_others_slots():
    def copy_params(inner, state, x):
        return inner(state, x).replace(extras={"last": state.params})

    grads = sf.wrap(tally(sf.grad(dot)), copy_params, lambda s: s.with_extra("last", s.params))
    step = sf.compile(sf.optimize(grads, optim.sgd(1.0)), "eager", donate=True)
    state, _ = run(step, step.init(weight()), [t(1), t(2)])
    assert (state.params, state.extras) == ({"w": -3}, {"seen": 3, "last": {"w": -1}})


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (sf.optimize(tally(sf.grad(dot), "typo"), SGD), sf.StateError, "no such slot"),
        (sf.optimize(tally(sf.grad(dot), value=lambda _, x: x), SGD), sf.StateError, "shape"),
        (sf.optimize(tally(sf.grad(dot), value=lambda *_: 1), SGD), sf.ArgumentError, "tensors"),
        (
            sf.optimize(sf.clip_per_example(tally(sf.grad(dot)), 1.0), SGD),
            sf.CompositionError,
            "outside clip_per_example",
        ),
        (
            sf.accumulate_calls(sf.optimize(tally(sf.grad(dot)), SGD), 2),
            sf.CompositionError,
            r"Use accumulate\(\)",
        ),
    ],
)
def test_a_slot_that_cannot_be_kept_is_refused_and_costs_no_state(step, error, message):
    step = sf.compile(step, "eager", donate=True)
    state = step.init(weight())
    with pytest.raises(error, match=message):
        step(state, t(1, 2))
    assert state.params["w"] == 0
