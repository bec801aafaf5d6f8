"""Randomness follows the batch, so that what the tuner picks changes no number.

Each generator that reads can draw from has a key: a hash of the state in which the untuned script
would have it as an epoch begins. Before a batch is read, it is seeded from that and the position.
"""

from collections.abc import Callable, Sequence

from autotune.loaders import native_rng, rng

MAX_GENERATORS = 63


def generators_of(owned: Sequence[rng.Generator]) -> list[rng.Generator]:
    return [*rng.global_generators(), *owned][:MAX_GENERATORS]


def can_seed_all(owned: Sequence[rng.Generator]) -> bool:
    return len(rng.global_generators()) + len(owned) <= MAX_GENERATORS


class BatchSeeds:
    def __init__(self, generators: list[rng.Generator], keys: Sequence[int] | None = None) -> None:
        """Without `keys`, the present states give them."""
        self.keys = tuple(map(rng.state_hash, generators) if keys is None else keys)
        self._generators = generators[: len(self.keys)]
        self._advanced = 0
        self._saved: dict[
            int, tuple[object, rng.State]
        ] = {}  # by place: its raw state, and its state

    def seed(self, epoch: int, position: int) -> None:
        for generator, key in zip(self._generators, self.keys, strict=False):
            rng.seed(generator, hash((key, epoch, position)) % 2**63)

    def seed_unreadable(self, salt: int, position: int) -> None:
        """Native generators that cannot be read have no key, so `salt` tells passes apart."""
        native_rng.seed_unreadable(hash((self.keys, salt, position)) % 2**63)

    def raw_states(self) -> list[object]:
        return list(map(rng.raw_state_of, self._generators))

    def drawn_since(self, raw_states: list[object]) -> int:
        """A bit for each generator that has moved."""
        pairs = enumerate(zip(self.raw_states(), raw_states, strict=True))
        return sum(1 << bit for bit, (now, then) in pairs if now != then)

    def advance(self, drawn: int) -> None:
        """In the training process, once an epoch for each generator that reads drew from.
        Otherwise the next epoch would get the same key."""
        if new := drawn & ~self._advanced:
            self._advanced |= new
            for bit, generator in enumerate(self._generators):
                if new >> bit & 1:
                    rng.advance(generator)

    def read_here(self, read: Callable[[], object], position: int) -> object:
        """As a worker would, leaving the loop's own random numbers alone."""
        with rng.keeping_states(self._generators):
            self.seed(0, position)
            seeded = self.raw_states()
            batch = read()
            drawn = self.drawn_since(seeded)
        self.advance(drawn)
        return batch

    def read_unless_random(self, read: Callable[[], object]) -> list[object]:
        """Far cheaper, for reads that draw nothing. Empty if this one did."""
        before = self.raw_states()
        for place, raw_state in enumerate(before):
            if place not in self._saved or self._saved[place][0] != raw_state:
                self._saved[place] = raw_state, rng.state_of(self._generators[place])
        batch = read()
        if self.raw_states() == before:
            return [batch]
        for place, (_, state) in self._saved.items():
            rng.set_state(self._generators[place], state)
        return []
