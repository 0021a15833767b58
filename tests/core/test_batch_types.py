"""Batches that are no plain containers."""

import collections
import dataclasses
import functools
from types import SimpleNamespace

import pytest
import torch

import stepfn as sf
from stepfn import loop, optim
from support import library, on, t

VALUES = [4.0, 0.0, 2.0, 1.0, 3.0]  # whose mean is 2


class Rows:
    def __init__(self, x):
        self.x = x


class MoreRows(Rows):
    pass


sf.register_batch(
    Rows,
    count=lambda batch: len(batch.x),
    map_tensors=lambda batch, fn: type(batch)(fn(batch.x)),
    select=lambda batch, indices: type(batch)(batch.x[indices]),
)


@functools.cache
def fields():
    @library("tensordict").tensorclass
    class Fields:
        x: torch.Tensor

    return Fields


def tensordict(*args, **kwargs):
    return library("tensordict").TensorDict(*args, **kwargs)


def geometric():
    return library("torch_geometric.data")


def graphs(values):
    return geometric().Batch.from_data_list([geometric().Data(x=t(value)) for value in values])


def hetero_graphs(values):
    return geometric().Batch.from_data_list(
        [geometric().HeteroData(paper={"x": t(value)}) for value in values]
    )


KINDS = {
    "registered": (lambda v: MoreRows(t(*v)), lambda b: b.x),
    "inside a dict": (lambda v: {"rows": Rows(t(*v)), "y": t(*v)}, lambda b: b["rows"].x),
    "graphs": (graphs, lambda b: b.x),
    "hetero graphs": (hetero_graphs, lambda b: b["paper"].x),
    "tensordict": (lambda v: tensordict({"in": {"x": t(*v)}}, [len(v)]), lambda b: b["in", "x"]),
    "tensordict without a size": (lambda v: tensordict(x=t(*v)), lambda b: b["x"]),
    "tensorclass": (lambda v: fields()(x=t(*v), batch_size=[len(v)]), lambda b: b.x),
    "jagged": (
        lambda v: torch.nested.nested_tensor([t(x) for x in v], layout=torch.jagged),
        lambda b: b.values(),
    ),
    "nested": (lambda v: torch.nested.nested_tensor([t(x) for x in v]), lambda b: b.values()),
}
each_kind = pytest.mark.parametrize(("make", "read"), KINDS.values(), ids=KINDS)
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested")


@each_kind
@pytest.mark.parametrize("microbatches", [1, 2, 5])
def test_it_is_counted_split_and_copied(make, read, microbatches):
    grads = sf.accumulate(sf.grad(lambda w, b: (w * read(b).mul_(3)).mean()), microbatches)
    batch = make(VALUES)
    result = grads(grads.init(torch.ones(())), batch)
    assert (result.weight, result.mean().item()) == (5, pytest.approx(6))
    assert read(batch).tolist() == VALUES


@each_kind
def test_it_is_weighted_in_an_evaluation(make, read):
    grads = sf.grad(lambda w, b: (w * read(b)).mean())
    batches = [make(VALUES[:1]), make(VALUES[1:])]
    assert sf.evaluate(sf.eval_step(grads), grads.init(torch.ones(())), batches)["loss"] == 2


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("nested", "jagged")])
def test_it_is_moved(kind):
    make, read = KINDS[kind]
    batch = make(VALUES)
    assert read(loop.to_device(batch, "meta")).is_meta and read(batch).is_cpu


@pytest.mark.parametrize("kind", ["registered", "graphs", "tensordict", "jagged"])
@on("aot_eager")
@pytest.mark.in_turn(2)
def test_it_trains_compiled(kind, backend):
    make, read = KINDS[kind]
    step = sf.make_step(lambda w, b: (w * read(b)).mean(), optim.sgd(1.0), microbatches=2)
    assert sf.compile(step, backend)(step.init(torch.ones(())), make(VALUES))[0].params == -1


def test_a_list_of_graphs_is_a_batch_of_them():
    grads = sf.accumulate(sf.grad(lambda w, b: w * torch.cat([g.x for g in b]).mean()), 2)
    result = grads(grads.init(torch.ones(())), [geometric().Data(x=t(value)) for value in VALUES])
    assert (result.weight, result.mean()) == (5, 2)


def test_graphs_that_were_changed_after_collation_are_not_split():
    batch, grads = graphs(VALUES), sf.accumulate(sf.grad(lambda w, b: (w * b.x).mean()), 2)
    batch.extra = t(*VALUES)
    with pytest.raises(sf.BatchError, match=r"extra.*Microbatches"):
        grads(grads.init(torch.ones(())), batch)


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


@pytest.mark.parametrize("unknown", [SimpleNamespace, Slotted])
def test_an_unknown_object_is_copied_but_not_split(unknown):
    batch, grads = unknown(x=t(1, 3)), sf.grad(lambda w, b: (w * b.x.mul_(2)).mean())
    state = grads.init(torch.ones(()))
    assert grads(state, batch).mean() == 4 and batch.x.tolist() == [1, 3]
    with pytest.raises(sf.BatchError, match="register_batch"):
        sf.accumulate(grads, 2)(state, batch)


@pytest.mark.parametrize("microbatches", [1, 2, 4])
def test_a_wrap_that_drops_rows_is_counted_anew(microbatches):
    positives = sf.wrap(sf.grad(lambda w, x: (w * x).mean()), lambda f, s, x: f(s, x[x > 0]))
    grads = sf.accumulate(positives, microbatches)
    assert grads(grads.init(torch.zeros(())), t(4, -1, 1, 1)).mean() == 2


@dataclasses.dataclass
class Record:
    x: torch.Tensor


@pytest.mark.parametrize(
    "pack",
    [
        Record,
        collections.namedtuple("Named", "x"),
        lambda x: collections.OrderedDict(x=x, flag=True, name="a", nothing=None, rate=0.5),
        lambda x: collections.UserDict(x=x, dtype=torch.float32),
    ],
)
@on("aot_eager")
def test_plain_containers_compile_whole(pack, backend):
    def loss_fn(w, batch):
        return (w * (batch.x if hasattr(batch, "x") else batch["x"])).mean()

    step = sf.compile(sf.make_step(loss_fn, optim.sgd(1.0)), backend)
    assert step(step.init(torch.zeros(())), pack(t(*VALUES)))[0].params == -2
    report = sf.compile_report(step)
    assert not (report.graph_breaks or report.fallbacks)
