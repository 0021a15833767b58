"""Steps made of steps on several ranks, against one process."""

import copy
import warnings

import pytest
import torch
from torch import nn

import padded
import stepfn as sf
from players import parts, plain_game, players, samples
from ranks import assert_agree, check, main, mine, shared_folder
from stepfn import optim
from support import assert_holds, dot, mse, plain_loop, run, running_on, t, weight
from towers import contrast, couples, embed, towers, whole_loss
from zoo import mlp, pairs

REDUCTIONS = [
    sf.all_reduce,
    lambda grads: sf.all_reduce(grads, bucket_mb=1e-6),
    lambda grads: sf.shard(grads, "optimizer"),
    lambda grads: sf.shard(grads, "params"),
]


def dealt(batch, rank, cuts):
    """The rows from `cuts[rank]` to the next cut, of which there may be none."""
    own = {key: value[cuts[rank] : cuts[rank + 1]] for key, value in batch.items()}
    return own if cuts[rank] < cuts[rank + 1] else None


@check
def a_game_is_the_single_process_one(rank, size):
    model, batches = players(), [samples(7) for _ in range(4)]
    expected, _ = plain_game(model, batches, 2, 2)
    for index, reduce in enumerate(REDUCTIONS):
        critic, generator = parts(reduce)
        step = sf.sequence(critic=sf.repeat(critic, 2), generator=sf.every(generator, 2))
        step, own = sf.compile(step, "eager", True), [dealt(x, rank, [0, 5, 5, 7]) for x in batches]
        state, history = run(step, step.init(model), own[:3])
        sf.save(state, shared_folder(f"game{index}"))
        state, _ = step(sf.load(shared_folder(f"game{index}"), step.init(model)), own[3])
        assert_holds(sf.make_step(mse, optim.sgd()).init(sf.to_module(state)), expected)
        assert_agree(history)


@check
def fine_tuning_is_the_single_process_one(rank, size):
    """Ranks differ in their counts of microbatches, and in whether they have padding."""
    model, lengths = padded.Model(), (9, 90, 3, 80, 90, 90)
    model.embed.requires_grad_(False)
    batches = [padded.tokens(*lengths) for _ in range(3)]
    expected, _ = plain_loop(
        model, padded.loss_fn, batches, lambda p: torch.optim.AdamW(p, 0.01, eps=1e-3)
    )
    own = [dealt(batch, rank, [0, 4, 4, 6]) for batch in batches]
    for index, reduce in enumerate(REDUCTIONS):
        grads = sf.trim_padding(sf.fuse_head(sf.grad(padded.loss_fn), "head"), padded.MASKS)
        step = sf.optimize(reduce(grads), optim.master_weights(optim.adamw(0.01, eps=1e-3)))
        state, _ = step(first := step.init(model, share_frozen=True), own[0])
        sf.save(state, shared_folder(f"tuned{index}"), frozen=False)
        state, _ = step(sf.load(shared_folder(f"tuned{index}"), first), own[1])
        other = sf.optimize(REDUCTIONS[index - 1](grads), step.optimizer)
        state, _ = other(sf.transfer(state, other.init(model)), own[2])
        assert_holds(sf.grad(mse).init(sf.to_module(state)), expected)
    model.embed.weight.data += rank
    with pytest.raises(sf.RankError, match=r"'embed\.weight' differs between ranks"):
        step.init(copy.deepcopy(model), share_frozen=True)


@check
def a_loss_per_token_is_the_single_process_one(rank, size):
    """One rank has no data, and must not take its head for one that is never called."""
    model, batches = padded.Model(tied=True), [padded.tokens(9, 30, 3, 20, 7, 8) for _ in range(2)]
    expected, _ = plain_loop(model, padded.policy_loss, batches, lambda p: torch.optim.SGD(p, 0.1))
    for reduce in REDUCTIONS:
        grads = sf.trim_padding(sf.fuse_head(sf.grad(padded.policy_loss), "head"), padded.MASKS)
        state = (step := sf.optimize(reduce(grads), optim.sgd(0.1))).init(model)
        with warnings.catch_warnings():
            warnings.simplefilter("error", sf.StepfnWarning)
            for batch in batches:
                state, _ = step(state, dealt(batch, rank, [0, 4, 4, 6]))
        assert_holds(sf.grad(mse).init(sf.to_module(state)), expected)


@check
def compiled_in_buckets_with_a_head_that_is_called_twice(rank, size):
    def loss_fn(model, batch):
        first = model(batch["input_ids"], batch["attention_mask"])
        second = model(batch["input_ids"].flip(1), batch["attention_mask"])
        each = sf.per_token(lambda a, b: (a.softmax(-1) * b).sum(-1), first, second)
        return sf.Loss(each.sum(), each.numel())

    model, batch = padded.Model(), padded.tokens(5, 4, 3, 5, 2, 5)
    for loss in (loss_fn, padded.policy_loss):
        expected, _ = plain_loop(model, loss, [batch], lambda p: torch.optim.SGD(p, 0.1))
        grads = sf.all_reduce(sf.fuse_head(sf.grad(loss), "head"), bucket_mb=1e-6)
        with running_on("staged") as backend:
            step = sf.compile(sf.optimize(grads, optim.sgd(0.1)), backend)
            assert_holds(step(step.init(model), dealt(batch, rank, [0, 2, 4, 6]))[0], expected)
        assert sf.compile_report(step).fallbacks == ()


@check
def wrt_alone_updates_in_place(rank, size):
    model, batch = mlp(), pairs()
    frozen = sf.to_module(sf.grad(mse).init(model))
    frozen[2].weight.requires_grad_(False)
    expected, _ = plain_loop(frozen, mse, [batch] * 2, lambda p: torch.optim.Adam(p, 0.01))
    for reduce in REDUCTIONS:
        step = sf.optimize(reduce(sf.grad(mse, ["0.weight", "2.bias"])), optim.adam(0.01))
        state, _ = run(sf.compile(step, "eager", True), step.init(model), [mine(rank, batch)] * 2)
        assert_holds(sf.grad(mse).init(sf.to_module(state)), expected)


@check
def cached_grad_is_the_whole_batchs_on_uneven_and_empty_ranks(rank, size):
    model, batches = towers(), [couples(7) for _ in range(3)]
    expected, losses = plain_loop(
        model, whole_loss, batches, lambda p: torch.optim.AdamW(p, 0.01, eps=1e-3)
    )
    cuts = [[0, 1, 5, 7], [0, 0, 2, 7], [0, 7, 7, 7]]
    for reduce in REDUCTIONS:
        step = sf.optimize(reduce(sf.cached_grad(embed, contrast, 2)), optim.adamw(0.01, eps=1e-3))
        own = [dealt(batch, rank, own) for batch, own in zip(batches, cuts, strict=True)]
        state, history = run(step, step.init(model), [*own, None])
        assert_holds(sf.grad(mse).init(sf.to_module(state)), expected)
        assert [m["loss"].item() for m in history] == pytest.approx([*losses, 0])
        assert [m["id"].tolist() for m in history[:3]] == [x["id"].tolist() for x in batches]
        assert [m["weight"] for m in history] == [7, 7, 7, 0]
        scores = sf.evaluate(sf.eval_step(step.grads), step.init(model), own[:1])
        assert scores["loss"] == pytest.approx(losses[0])


@check
def a_rank_that_fails_to_embed_stops_all(rank, size):
    def failing(model, batch):
        return embed(model, batch) if rank or len(batch["a"]) == 2 else 1 / 0

    for reduce in REDUCTIONS:
        grads = reduce(sf.cached_grad(failing, contrast))
        state = grads.init(towers())
        with pytest.raises(sf.RankError if rank else ZeroDivisionError, match="division by zero"):
            grads(state, couples(3))
        assert grads(state, couples(2)).weight == 2 * size


@check
def a_target_follows_a_sharded_source(rank, size):
    model = nn.ModuleDict({"a": nn.Linear(4, 2), "b": nn.Linear(4, 2).requires_grad_(False)})
    grads = sf.shard(sf.grad(lambda model, batch: mse(model["a"], batch)), "params")
    step = sf.track(sf.optimize(grads, optim.sgd(0.1)), "a", "b", 0.25)
    trained = sf.to_module(step(step.init(model), pairs())[0])
    torch.testing.assert_close(
        trained["b"].weight, 0.25 * model["b"].weight + 0.75 * trained["a"].weight
    )


@check
def scan_waits_for_the_longest_rank(rank, size):
    step = sf.scan(sf.make_step(dot, optim.sgd(1.0)))
    state, metrics = step(step.init(weight()), mine(rank, t(1, 1, 1)[:, None], t(3)[:, None]))
    assert state.params["w"] == -4 and metrics["weight"].tolist() == [2, 1, 1]


@check
def fit_takes_a_game_and_refuses_one_that_would_drift(rank, size):
    (critic, generator), model, batches = parts(), players(), [samples(6) for _ in range(2)]
    step, own = (
        sf.sequence(critic=critic, generator=generator),
        [dealt(x, rank, [0, 2, 4, 6]) for x in batches],
    )
    state, _ = sf.fit(step, step.init(model), own, max_epochs=1, validation=own, progress=False)
    assert_holds(state, plain_game(model, batches)[0])
    with pytest.raises(sf.CompositionError, match="the same all_reduce"):
        sf.sequence(critic=critic, generator=parts(lambda grads: grads)[1]).init(model)


if __name__ == "__main__":
    main()
