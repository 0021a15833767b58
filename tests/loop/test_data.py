"""The sampler, windows, and moving batches."""

import hashlib
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

import stepfn as sf
from stepfn import loop
from stepfn.loop import _sampler


@given(st.integers(1, 30), st.integers(1, 9), st.integers(1, 5), st.booleans(), st.integers(0, 30))
def test_the_ranks_share_each_batch_with_no_duplicate(examples, size, ranks, drop_last, skip):
    drop_last = drop_last and size <= examples

    def batches(**options):
        sampler = loop.Sampler(examples, size, drop_last=drop_last, **options)
        sampler.set_epoch(2, skip)
        length, found = len(sampler), list(sampler)
        assert length == len(found)
        return found

    whole, shares = batches(), [batches(rank=rank, ranks=ranks) for rank in range(ranks)]
    left = max(examples - skip, 0)
    assert len({i for batch in whole for i in batch}) == left - left % size * drop_last
    for index, batch in enumerate(whole):
        parts = [share[index] if index < len(share) else [] for share in shares]
        assert sorted(i for part in parts for i in part) == sorted(batch)
        assert max(map(len, parts)) - min(map(len, parts)) <= 1


def test_the_order_depends_on_the_seed_and_the_epoch_alone():
    def order(seed, epoch):
        sampler = loop.Sampler(range(20), 20, seed=seed)
        sampler.set_epoch(epoch)
        return tuple(next(iter(sampler)))

    assert order(0, 1) == order(0, 1)
    assert len({order(seed, epoch) for seed in range(3) for epoch in range(3)}) == 9
    assert list(loop.Sampler(7, per_device=2, shuffle=False, rank=1, ranks=2)) == [[1, 3], [5]]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 2, "per_device": 2},
        {"batch_size": 0},
        {"batch_size": 9, "drop_last": True},
    ],
)
def test_bad_sizes(options):
    with pytest.raises(sf.ArgumentError):
        loop.Sampler(5, **options)


def test_the_order_is_the_one_that_checkpoints_count_on():
    seed = int.from_bytes(hashlib.blake2b(b"3 0", digest_size=7).digest(), "little")
    expected = torch.randperm(100_000, generator=torch.Generator().manual_seed(seed))
    assert list(loop.Sampler(100_000, 30_000, seed=3)) == [
        x.tolist() for x in expected.split(30_000)
    ]


@pytest.mark.parametrize("examples", [2, 4097, 20_000])
def test_a_computed_order_has_each_example_once(examples, monkeypatch):
    monkeypatch.setattr(_sampler, "_MOST_STORED", 1)
    order = list(itertools.chain(*loop.Sampler(examples, 777)))
    assert sorted(order) == list(range(examples))


def test_a_huge_order_is_samplerd_without_being_stored():
    first = torch.tensor(next(iter(loop.Sampler(10**12, 10_000)))) / 10**12
    assert first.histc(10, 0, 1).tolist() == pytest.approx([1000] * 10, abs=120)
    assert first.diff().abs().mean() == pytest.approx(1 / 3, abs=0.01)


def test_workers_are_seeded_by_epoch_and_position():
    sampler = loop.Sampler(6, 2)

    def numbers(workers):
        options = {"num_workers": workers, "collate_fn": lambda _: torch.rand(()).item()}
        return list(DataLoader(range(6), batch_sampler=sampler, **options))

    first, second = numbers(1), numbers(1)
    assert len({*first, *second}) == 6
    sampler.set_epoch(0, skip=2)
    assert numbers(2) == first[1:]


def test_the_last_window_is_short():
    assert [w.parts for w in loop.windows(range(5), 2)] == [(0, 1), (2, 3), (4,)]


def test_to_device_reaches_into_markers_and_leaves_lengths_on_the_host():
    x = torch.ones(2)
    batch = sf.Microbatches([{"mask": sf.Shared([x]), "text": "a", "packed": pack_sequence([x])}])
    (moved,) = loop.to_device(batch, "meta").parts
    assert moved["mask"].value[0].is_meta and moved["text"] == "a"
    assert moved["packed"].data.is_meta and moved["packed"].batch_sizes.is_cpu
