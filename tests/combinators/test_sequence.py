"""`sequence`, `repeat` and `every`, against a plain loop with two optimizers."""

import pytest
import torch

import stepfn as sf
from players import critic_loss, generator_loss, parts, plain_game, players, samples, without_real
from stepfn import optim
from support import (
    assert_holds,
    assert_near,
    assert_same,
    dot,
    exhaustive,
    on,
    run,
    t,
    values,
    weight,
)

SGD = optim.sgd(1.0)
STEP = sf.make_step(dot, SGD)


def game(critic_steps=2, generator_every=2):
    critic, generator = parts()
    return sf.sequence(
        critic=sf.repeat(critic, critic_steps), generator=sf.every(generator, generator_every)
    )


@pytest.mark.parametrize("donate", [False, True])
@on("eager", "blind", "aot_eager", "recorded")
@pytest.mark.in_turn(2)
def test_a_game_is_the_plain_loops(donate, backend):
    model, batches = players(), [samples() for _ in range(6)]
    batches[3] = without_real(batches[3])
    step = sf.compile(game(), backend, donate)
    state, history = run(step, step.init(model), batches)
    expected, losses = plain_game(model, batches, critic_steps=2, generator_every=2)
    assert_holds(state, expected)

    def column(name):
        return [metrics[name].item() for metrics in history]

    assert column("generator/loss")[1::2] == pytest.approx(losses["generator"])
    assert column("critic/loss")[0] == pytest.approx(sum(losses["critic"][:2]) / 2)
    assert column("critic/rows") == [12] * 6 and column("critic/skipped_repeats")[2:4] == [0, 2]
    assert column("critic/skipped") == [False, False, False, True, False, False]
    assert column("generator/applied") == [False, True] * 3 and not any(column("generator/skipped"))
    assert all(column("applied") + column("finite")) and not any(column("skipped"))
    counts = [
        state.counters,
        *(state.extras[f"{part}/counters"] for part in ("critic", "generator")),
    ]
    assert [[int(n) for n in own] for own in counts] == [[6, 6, 0], [12, 10, 2], [6, 3, 0]]
    assert not sf.compile_report(step).fallbacks


def test_each_part_has_its_own_schedule_scale_and_slots():
    def part(name, factor):
        grads = sf.grad(lambda model, x: model[name] * x.sum() * factor, wrt=name)
        grads = sf.precision(grads, "fp32", sf.DynamicScale(2.0**127))
        step = sf.skip_nonfinite(sf.optimize(grads, optim.sgd(lambda count: 1.0 + count)))
        return sf.ema(step, 0.5)

    step = sf.sequence(a=sf.repeat(part("a", 1), 2), b=part("b", 2))
    state, history = run(step, step.init({"a": torch.zeros(()), "b": torch.zeros(())}), [t(1)] * 2)
    assert state.params == {"a": -10, "b": -2}
    assert [(m["a/lr"], m["b/lr"]) for m in history] == [(2, 1), (4, 1)]
    assert [(m["a/loss_scale"], m["b/loss_scale"]) for m in history] == [
        (2.0**127, 2.0**127),
        (2.0**127, 2.0**126),
    ]
    assert sf.averaged(state, "a/ema").params["a"] == -10 / 2 - 6 / 4 - 3 / 8 - 1 / 16
    assert step(state.with_lr_scale(0.5), t(1))[1]["b/lr"] == 1


def test_parts_share_parameters_buffers_and_the_carry():
    def loss_fn(model, x, context):
        return sf.Loss((model(x) * context.carry).sum(), 1, carry=context.carry + 1)

    step = sf.make_step(loss_fn, optim.sgd(0.1))
    both, x = sf.sequence(a=step, b=step), torch.randn(4, 2)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    found, _ = both(both.init(model, carry=torch.ones(())), x)
    expected, _ = run(step, step.init(model, carry=torch.ones(())), [x, x])
    assert_same(
        (found.params, found.buffers, found.carry),
        (expected.params, expected.buffers, expected.carry),
    )


def test_each_update_has_other_random_numbers():
    step = sf.make_step(
        lambda m, x: sf.Loss(m["w"] * (r := torch.rand(1)), 1, {"r": sf.Concat(r)}), SGD
    )
    step = sf.sequence(a=sf.repeat(step, 3), b=step)
    _, history = run(step, step.init(weight()), [t(0)] * 2)
    assert len({x for m in history for x in m["a/r"].tolist() + m["b/r"].tolist()}) == 8


def test_they_nest():
    inner = sf.sequence(x=STEP, y=sf.every(sf.repeat(STEP, 10), 3))
    step = sf.sequence(a=sf.repeat(inner, 2), b=sf.every(inner, 2))
    state, history = run(step, step.init(weight()), [t(1)] * 6)
    assert state.params["w"] == -((12 + 4 * 10) + (3 + 10))
    assert [bool(m["a/y/applied"]) for m in history] == [False, True, True] * 2
    assert state.extras["a/y/counters"].updates == 40 and state.extras["b/counters"].updates == 3


def test_a_guard_outside_makes_each_skip_total():
    def halve(inner, state, batch):
        state, metrics = inner(state, batch)
        return state.replace(params={"w": state.params["w"] / 2}), metrics

    bad = sf.optimize(sf.grad(lambda model, x: dot(model, x * torch.nan)), SGD)
    step = sf.skip_nonfinite(
        sf.sequence(good=sf.optimize(sf.grad(dot), SGD), bad=sf.wrap(bad, halve))
    )
    state, history = run(step, step.init(weight(8.0)), [t(2), t(torch.nan)])
    assert state.params["w"] == 6 and [bool(m["skipped"]) for m in history] == [False, True]
    assert [int(n) for n in state.extras["bad/counters"]] == [2, 0, 2]


def test_layers_outside_act_once_a_call():
    step = sf.ema(sf.ema(sf.sequence(a=STEP, b=STEP), 0.5), 0.75, name="slow")
    step = sf.derive(step, lambda m: {"gap": m["a/loss"] - m["b/loss"]})
    state, history = run(step, step.init(weight()), [t(2), t(torch.nan)])
    assert (state.extras["ema"]["w"], sf.averaged(state, "slow").params["w"]) == (-2, -1)
    assert history[0]["gap"] == 4


def test_repeat_is_the_python_loop_and_merges_by_the_rules():
    critic, _ = parts()
    critic = sf.derive(critic, lambda m: {"twice": 2 * m["rows"]})
    state, batch = critic.init(players()), samples()
    found, metrics = sf.repeat(critic, 3)(state, batch)
    expected, history = run(critic, state, [batch] * 3)
    assert_same(found, expected)
    assert metrics["best"] == max(m["best"] for m in history)
    assert (metrics["rows"], metrics["twice"], metrics["weight"]) == (18, 36, 18)
    assert metrics["loss"].item() == pytest.approx(sum(m["loss"].item() for m in history) / 3)


def test_a_repeat_that_is_skipped_does_not_spoil_the_others():
    def loss_fn(model, x):
        return sf.Loss(model["w"] * x.sum(), 1, {"x": x.sum()})

    grads = sf.precision(sf.grad(loss_fn), "fp32", sf.DynamicScale(2.0**127))
    step = sf.repeat(sf.skip_nonfinite(sf.optimize(grads, SGD)), 3)
    state, metrics = step(step.init(weight()), t(2))
    assert state.params["w"] == -4 and metrics["skipped_repeats"] == 1
    assert metrics["applied"] and metrics["finite"] and not metrics["skipped"]
    assert (metrics["grad_norm"], metrics["loss"]) == (2, -2)


@on("blind")
def test_every_computes_nothing_in_between(backend):
    calls = []
    step = sf.every(sf.make_step(lambda model, x: calls.append(1) or dot(model, x), SGD), 3)
    state, _ = run(step, step.init(weight()), [t(1)] * 3)
    state, history = run(step, state, [t(1)] * 2)
    assert len(calls) == 1
    assert not any(m["applied"] or m["skipped"] or m["weight"] for m in history)
    assert step(state.clone(), t(5))[0].params["w"] == -6


def test_a_state_that_every_left_alone_is_not_consumed_with_the_next():
    step = sf.every(sf.make_step(dot, optim.adam(1.0)), 2)
    before = values(first := step.init(weight()))
    sf.compile(step, "eager", donate=True)(step(first, t(1))[0], t(1))
    assert_same(values(first), before)


@on("eager", seldom=["aot_eager"])
def test_each_member_of_a_stack_plays_its_own_game(backend):
    step, batches = game(), [samples(), samples()]
    states = [step.init(players()), step(step.init(players()), samples())[0]]
    mapped, history = run(sf.compile(sf.vmap(step), backend), sf.stack(states), batches)
    for index, (found, state) in enumerate(zip(sf.unstack(mapped), states, strict=True)):
        expected, wanted = run(step, state, batches)
        assert_near(found.replace(rng=expected.rng), expected)
        assert_near(
            {name: history[1][name][index] for name in wanted[1]}, wanted[1], check_dtype=False
        )


@pytest.mark.new_dynamo
@pytest.mark.compile
@exhaustive
def test_in_the_users_own_compiled_loop():
    step, model, batch = game(generator_every=1), players(), samples()
    compiled = torch.compile(lambda s, b: step(s, b), fullgraph=True, backend="eager")
    state, metrics = compiled(step.init(model), batch)
    assert_holds(state, plain_game(model, [batch], critic_steps=2)[0])
    assert metrics["critic/rows"] == 12


def test_a_checkpoint_holds_every_part(tmp_path):
    def scaled(grads):
        return sf.precision(grads, "fp32", sf.DynamicScale(growth_interval=1))

    critic, generator = parts(scaled)
    step, batches = sf.sequence(critic=critic, generator=sf.every(generator, 2)), [samples()] * 3
    state, _ = run(step, step.init(players()), batches)
    sf.save(state, tmp_path)
    loaded = sf.load(tmp_path, step.init(players(), seed=1))
    assert_same(run(step, loaded, batches), run(step, state, batches))


def test_a_sequence_evaluates_each_part():
    critic, generator = parts()
    step = sf.sequence(critic=critic, generator=generator)
    model, batches = players(), [samples(2), samples(5)]
    both = sf.sequence(critic=sf.eval_step(critic.grads), generator=sf.eval_step(generator.grads))
    scores = sf.evaluate(both, step.init(model), batches)
    whole = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    assert scores["critic/loss"] == pytest.approx(critic_loss(model, whole).total.item() / 7)
    assert scores["generator/loss"] == pytest.approx(generator_loss(model, whole).item())
    assert scores["critic/rows"] == scores["weight"] == 7


def test_explain_names_the_part():
    step = game()
    state = step.init(players())
    why = sf.explain(step, state, without_real(samples()))
    assert (why.part, why.cause) == ("critic", "input") and "batch['real']" in str(why)
    assert (sf.explain(step, state, None).cause, sf.explain(step, state, samples()).cause) == (
        "empty",
        None,
    )


def test_an_error_in_a_later_part_costs_no_state():
    failing = sf.make_step(lambda model, x: 1 / 0, SGD)
    step = sf.compile(sf.sequence(a=sf.make_step(dot, optim.adam()), b=failing), "eager", True)
    before = values(state := step.init(weight()))
    with pytest.raises(ZeroDivisionError):
        step(state, t(1))
    assert_same(values(state), before)


def test_it_prints_as_it_is_built():
    step = sf.optimize(sf.grad(dot), SGD)
    assert repr(sf.sequence(a=sf.repeat(step, 2), b=sf.every(step, 3))) == (
        "sequence(\n"
        "    a=repeat(optimize(grad(dot), sgd(1.0)), 2),\n"
        "    b=every(optimize(grad(dot), sgd(1.0)), 3),\n"
        ")"
    )


PAIR = sf.sequence(a=STEP, b=STEP)


@pytest.mark.parametrize(
    ("build", "fix"),
    [
        (lambda: sf.sequence(a=sf.grad(dot)), r"outside optimize\(\)"),
        (lambda: sf.sequence(a=sf.compile(STEP)), "Compile last"),
        (lambda: sf.sequence(a=sf.vmap(STEP)), r"vmap\(sequence"),
        (lambda: sf.sequence(a=STEP, b=sf.eval_step(STEP.grads)), "each kind"),
        (lambda: sf.skip_spikes(PAIR, limit=1), r"sequence\(name=skip_spikes"),
        (lambda: sf.accumulate_calls(PAIR, 2), r"sequence\(name=accumulate_calls"),
        (lambda: sf.accumulate_calls(sf.repeat(STEP, 2), 2), r"repeat\(accumulate_calls"),
        (lambda: sf.every(sf.every(STEP, 2), 2), "product of the two"),
        (lambda: sf.repeat(sf.eval_step(STEP.grads), 2), "Leave"),
        (lambda: sf.ema(sf.ema(STEP, 0.5), 0.9), "its own name"),
        (lambda: PAIR.grads, "for each part"),
        (
            lambda: sf.sequence(
                a=sf.optimize(sf.precision(sf.grad(dot), "fp16"), SGD), b=STEP
            ).init(weight()),
            "skip_nonfinite",
        ),
    ],
)
def test_a_wrong_pairing_is_refused_with_its_fix(build, fix):
    with pytest.raises(sf.CompositionError, match=fix):
        build()


@pytest.mark.parametrize(
    "build",
    [
        sf.sequence,
        lambda: sf.sequence(**{"a/b": STEP}),
        lambda: sf.repeat(STEP, 0),
        lambda: sf.every(STEP, 1.5),
        lambda: sf.ema(STEP, 0.5, "masks"),
    ],
)
def test_a_bad_argument_is_refused(build):
    with pytest.raises(sf.ArgumentError):
        build()


def test_a_state_of_another_step_is_refused():
    with pytest.raises(sf.StateError, match="a/counters"):
        PAIR(STEP.init(weight()), t(1))
    with pytest.raises(sf.StateError, match="opt_state"):
        sf.make_step(dot, optim.adam())(PAIR.init(weight()), t(1))


def test_parts_that_accumulate_calls_keep_each_others_buffers(backend):
    def part(name):
        step = sf.make_step(lambda m, x: m[name](x).square().mean(), optim.sgd(0), wrt=f"{name}.*")
        return sf.accumulate_calls(step, 2)

    model = torch.nn.ModuleDict({name: torch.nn.BatchNorm1d(2) for name in "ab"})
    step = sf.compile(sf.sequence(a=part("a"), b=part("b")), backend)
    state = step.init(model)
    for x in torch.randn(5, 4, 2):
        state, _ = step(state, x)
        model["a"](x), model["b"](x)
    state, _ = step(state, x * torch.nan)
    torch.testing.assert_close(state.buffers, dict(model.named_buffers()))


def test_a_part_prunes_what_it_trains_and_its_average_too():
    def loss_fn(model, x):
        return (model["a"] * model["b"] * x).mean()

    part = sf.ema(sf.make_step(loss_fn, optim.sgd(0.0), wrt="a"), 0.9)
    step = sf.sequence(part=sf.prune(part, 0.5))
    state, _ = step(step.init({name: t(1, 2)[None] for name in "ab"}), t(1))
    for found in (state, sf.averaged(state, "part/ema")):
        assert {name: x.tolist() for name, x in found.params.items()} == {
            "a": [[0, 2]],
            "b": [[1, 2]],
        }
    with pytest.raises(sf.ArgumentError, match="part/ema"):
        sf.averaged(state)


def test_a_penalty_on_a_constant_names_the_remedy():
    def loss_fn(model, x):
        made = model["a"] * x
        return torch.autograd.grad((model["b"] * made).sum(), made, create_graph=True)[0].mean()

    step = sf.make_step(loss_fn, optim.sgd(1.0), wrt="b")
    with pytest.raises(sf.LossError, match="requires_grad_"):
        step(step.init({"a": t(1), "b": t(1)}), t(1))
