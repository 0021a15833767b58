"""What a loss function is handed, whole or split."""

import dataclasses
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import stepfn as sf
from stepfn import optim
from support import assert_same, dot, t, values, weight

X = torch.arange(5.0)


def parts_of(batch, microbatches):
    seen = []

    def loss_fn(model, part):
        seen.append(part)
        return sf.Loss(model["w"] * 1, 1)

    grads = sf.accumulate(sf.grad(loss_fn), microbatches)
    grads(grads.init(weight()), batch)
    return seen


@pytest.mark.parametrize(("count", "sizes"), [(2, [3, 2]), (4, [2, 1, 1, 1]), (10**9, [1] * 5)])
def test_a_split_is_as_even_as_it_can_be(count, sizes):
    parts = parts_of(X, count)
    assert [len(part) for part in parts] == sizes
    assert torch.equal(torch.cat(parts), X)


def test_containers_keep_their_types_and_other_leaves_pass_through():
    @dataclasses.dataclass(frozen=True)
    class Example:
        x: torch.Tensor
        task: str

    Pair = namedtuple("Pair", "left right")
    batch = [Example(X, "qa"), Pair(X, None), {"t": torch.tensor(0.5), "n": np.arange(5)}, [X, X]]
    example, pair, rest, views = parts_of(batch, 2)[1]
    assert (example.x.tolist(), example.task) == ([3, 4], "qa")
    assert (pair.left.tolist(), pair.right) == ([3, 4], None)
    assert (rest["t"], rest["n"].tolist()) == (0.5, [3, 4])
    assert [view.tolist() for view in views] == [[3, 4]] * 2


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_shared_value_comes_whole_and_unwrapped(microbatches):
    for part in parts_of({"mask": sf.Shared(torch.eye(5)), "x": X}, microbatches):
        assert torch.equal(part["mask"], torch.eye(5))


def boxes(*counts):
    return [{"boxes": torch.full((n, 4), float(i))} for i, n in enumerate(counts)]


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_list_of_examples_is_split_with_the_tensors(kind):
    batch = {"texts": kind("abc"), "targets": kind(boxes(3, 1, 0)), "x": X[:3]}
    first, second = parts_of(batch, 2)
    assert (first["texts"], second["texts"]) == (kind("ab"), kind("c"))
    assert_same([first["targets"], second["targets"]], [boxes(3, 1), boxes(3, 1, 0)[2:]])


@pytest.mark.parametrize("counts", [(2, 2), (3, 3, 3), (1, 2, 4), (4, 4, 4, 4)])
@pytest.mark.parametrize(
    "form", ["stacked", "listed", "zipped", "plain boxes", "uncollated", "masks"]
)
def test_detection_batches_are_split_by_image_whatever_their_sizes(counts, form):
    images = [torch.full((3, 8 + i * (form != "stacked"), 8), i) for i in range(len(counts))]
    targets = [{**x, "labels": torch.ones(len(x["boxes"])).long()} for x in boxes(*counts)]

    def batch(start, stop):
        x, y = images[start:stop], targets[start:stop]
        if form == "stacked":
            return {"images": torch.stack(x), "targets": y}
        if form == "masks":
            masks = [torch.ones(len(target["boxes"]), 8, 8) for target in y]
            classes = [target["labels"] for target in y]
            return {"x": X[: len(counts)][start:stop], "mask_labels": masks, "classes": classes}
        return {
            "listed": {"images": x, "targets": y},
            "zipped": (tuple(x), tuple(y)),
            "plain boxes": {"images": x, "boxes": [target["boxes"] for target in y]},
            "uncollated": [{"image": a, **b} for a, b in zip(x, y, strict=True)],
        }[form]

    middle = (len(counts) + 1) // 2
    assert_same(parts_of(batch(0, None), 2), [batch(0, middle), batch(middle, None)])


def test_a_batch_of_lists_alone():
    images = [torch.zeros(3, n, n) for n in (2, 4)]
    parts = parts_of((images, boxes(1, 2)), 3)
    assert [(i[0].shape, len(b[0]["boxes"])) for i, b in parts] == [((3, 2, 2), 1), ((3, 4, 4), 2)]
    assert parts_of(["a", "b", "c"], 2) == [["a", "b"], ["c"]]


def test_examples_that_were_only_zipped_are_not_cut_along_their_channels():
    batch = tuple(zip(*[(torch.zeros(3, 2, 2), label) for label in range(4)], strict=True))
    for (images, labels), expected in zip(parts_of(batch, 2), [(0, 1), (2, 3)], strict=True):
        assert labels == expected and [image.shape for image in images] == [(3, 2, 2)] * 2
    grads = sf.grad(lambda model, batch: model["w"] * 1)
    assert grads(grads.init(weight()), batch).weight == 4


def test_collated_lists_of_texts_are_cut_inside():
    batch = default_collate([{"x": float(n), "choices": [f"{n}a", f"{n}b"]} for n in range(4)])
    assert parts_of(batch, 2)[1]["choices"] == [("2a", "3a"), ("2b", "3b")]


@pytest.mark.parametrize(
    "batch", [(["a", "b"], [torch.zeros(0, 4)] * 2), {"found": t(), "x": t(1, 2)}]
)
def test_an_empty_tensor_does_not_make_a_batch_empty(batch):
    grads = sf.grad(lambda model, batch: model["w"] * 1)
    assert grads(grads.init(weight()), batch).weight == 2


def test_a_pair_of_tensors_is_a_record_even_in_a_batch_of_two():
    first, _ = parts_of({"views": (t(1, 2), t(3, 4)), "y": t(5, 6)}, 2)
    assert first["views"] == (1, 3)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": X, "y": X[:3]}, r"batch\['y'\] has 3 rows, but batch\['x'\] has 5.*Shared"),
        ({"x": X[:0], "y": X}, r"batch\['y'\] has 5 rows"),
        ({"x": X[:2], "views": [{"ids": torch.ones(2, 3).long()}] * 2}, r"\['views'\] could be 2"),
        ({"x": X, "graph": SimpleNamespace(edges=X)}, r"batch\['graph'\].*cannot be split"),
        ({"x": X.to("meta")}, r"batch\['x'\] is on meta.*cpu"),
        ({"x": X[:2], "choices": [("a", "b"), ("c", "d")]}, r"batch\['choices'\] could be"),
        ({"pair": [tuple("abcd"), tuple("efgh")]}, r"batch\['pair'\] could be 2 examples"),
        (((torch.zeros(3, 2),) * 3, (0, 1, 2)), r"batch\[0\] could be 3 examples"),
        ({"y": X[:4], "views": [{"x": torch.ones(4, 5)}] * 4}, r"\['views'\] could be 4"),
        ({"y": X[:3], "teacher": [torch.ones(3, 5, 8)] * 3}, r"\['teacher'\] could be 3"),
        ({"x": X[:2], "labels": [X[:2], X[:2]]}, r"\['labels'\] could be 2"),
        (3.0, "no tensor or list"),
    ],
)
def test_a_bad_batch_names_its_leaf(batch, message):
    with pytest.raises(sf.BatchError, match=message):
        parts_of(batch, 2)


def test_only_a_split_needs_the_rows_to_agree():
    batch = {"x": X, "y": X[:3]}
    assert len(parts_of(batch, 1)) == 1
    assert len(parts_of(sf.Microbatches([batch, batch, None]), 7)) == 2


def test_microbatches_need_accumulate():
    grads = sf.grad(dot)
    with pytest.raises(sf.BatchError, match=r"accumulate\(grads\)"):
        grads(grads.init(weight()), sf.Microbatches([X]))


def test_a_bare_mean_is_weighted_by_its_examples():
    grads = sf.accumulate(sf.grad(lambda m, b: (m["w"] * b["x"]).mean()), 2)
    result = grads(grads.init(weight()), {"mask": sf.Shared(torch.eye(9)), "x": t(4, 0, 2)})
    assert (result.weight, result.sums["w"], result.mean()["w"]) == (3, 6, 2)


@pytest.mark.parametrize("batch", [None, t(), {"x": t(), "t": t(1)[0]}, sf.Microbatches([])])
@pytest.mark.parametrize("microbatches", [1, 3])
def test_an_empty_batch_never_reaches_the_loss(batch, microbatches):
    assert parts_of(batch, microbatches) == []


def test_a_loss_may_write_to_its_batch(backend):
    def loss_fn(model, batch):
        return dot(model, batch.pop("x").mul_(2))

    step, batch = sf.compile(sf.make_step(loss_fn, optim.sgd(1.0)), backend), {"x": t(1, 2)}
    before = values(batch)
    assert step(step.init(weight()), batch)[0].params["w"] == -3
    assert_same(values(batch), before)
