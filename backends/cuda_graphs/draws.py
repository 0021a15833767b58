"""Random numbers on the device that are the same whether or not a call is captured.

A graph can be seeded only as a whole. So in every call, captured or not, the first block that may
draw seeds the generator, and each later one draws on from where the last has stopped.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from stepfn._backend_api import devices, prng, users_line


class Draws:
    """Those of one call. `refuse` hears of any that a graph would not repeat."""

    def __init__(
        self, device: torch.device, rng: list[int], refuse: Callable[[str], None], watched: bool
    ) -> None:
        self.stream: prng.Stream | None = None  # from which the seed of the call is derived
        self.drew = False
        self._device, self._rng, self._refuse, self._watched = device, rng, refuse, watched
        self._generators = devices.device_ops(device).generators(device)
        self._starts: dict[int, Tensor | None] = {}  # of the blocks, by their own seeds
        self._end: Tensor | None = None
        self._in_block = False

    def position(self) -> Tensor:
        state: Tensor = self._generators.get_rng_state(self._device)
        return state

    @contextmanager
    def block(self, seed: int, stream: prng.Stream) -> Iterator[None]:
        on_host = self._watched and prng.host_positions()
        if isinstance(stream.tag, str | int):
            self._refuse(f"seeded() reseeds the device in the middle of the step{users_line()}")
            with prng.device_generator(self._device, seed):
                yield
        elif self._in_block:
            yield
        else:
            with self._in_turn(seed, stream):
                yield
        if on_host and on_host != prng.host_positions():
            self._refuse("it draws random numbers on the host")

    @contextmanager
    def _in_turn(self, seed: int, stream: prng.Stream) -> Iterator[None]:
        """A block whose seed has come before, as in a second pass, gets the same numbers again."""
        self.stream, again = self.stream or stream, seed in self._starts
        with prng.device_generator(self._device, prng.derive(self._rng, self.stream)):
            if (start := self._starts.setdefault(seed, self._end)) is not None:
                self._generators.set_rng_state(start, self._device)
            before, self._in_block = self.position(), True
            try:
                yield
            except BaseException:  # A pass that is begun again is no second pass.
                if not again:
                    del self._starts[seed]
                raise
            finally:
                self._in_block = False
            drew = not torch.equal(before, after := self.position())
        self.drew |= drew
        if not again:
            self._end = after
        elif drew:
            self._refuse(f"it draws the same random numbers in two passes{users_line()}")
