"""Randomness as an argument. Public noise follows from the plan's seed and the worker's id alone."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fedshot.arrays import Floats, Ids, Ints, Words

GOLDEN = 0x9E3779B97F4A7C15
FNV_START, FNV_PRIME = 0xCBF29CE484222325, 0x100000001B3

BASE_STREAM = -1  # the sequence itself
# Streams that no block uses
GROUP_STREAM, TURN_STREAM = 1 << 30, (1 << 30) + 1
REHEARSAL_SECRET_STREAM = 1 << 31


def worker_keys(ids: Ids | Sequence[bytes]) -> Words:
    """The 64-bit FNV-1a hash of each id. Keys seed noise; they never tell two workers apart."""
    padded = np.ascontiguousarray(ids, dtype=np.bytes_)
    keys = np.full(len(padded), FNV_START, np.uint64)
    for byte in padded.view(np.uint8).reshape(len(padded), padded.itemsize).T:
        keys = np.where(byte > 0, (keys ^ byte) * np.uint64(FNV_PRIME), keys)
    return keys


def mix(words: Words) -> Words:
    """SplitMix64's output function, in place."""
    words ^= words >> np.uint64(30)
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words


class Secret(Protocol):
    """Private noise: `Entropy` on real workers, a seeded `Noise` in rehearsals."""

    def words(self, count: int) -> Words: ...


@dataclass(frozen=True)
class Entropy:
    """Private noise from the operating system."""

    workers: int

    def words(self, count: int) -> Words:
        return np.frombuffer(os.urandom(8 * self.workers * count), np.uint64).reshape(self.workers, count)


@dataclass(frozen=True)
class Noise:
    """A repeatable sequence for each of k workers. Each call reads it from the start: see `stream`."""

    states: Words  # (k,)

    @classmethod
    def seeded(cls, seed: int, keys: Words) -> "Noise":
        return cls(mix(keys ^ mix(np.array([seed], np.uint64))))

    def __len__(self) -> int:
        return len(self.states)

    def stream(self, number: int) -> "Noise":
        """An independent sequence, 2³² words further on for each number."""
        return Noise(self.states + np.uint64(((number + 1) << 32) * GOLDEN % 2**64))

    def words(self, count: int) -> Words:
        """(k, count) uniform 64-bit words."""
        return mix(self.states[:, None] + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(GOLDEN))

    def words_by_place(self, count: int) -> Words:
        """The same as (count, k), which is faster where `count` is small."""
        return mix(np.arange(1, count + 1, dtype=np.uint64)[:, None] * np.uint64(GOLDEN) + self.states)

    def dither(self, count: int) -> Floats:
        """(k, count) uniform numbers in (0, 1), 16 bits each, lowest bits of a word first."""
        quarters = self.words(-(-count // 4)).astype("<u8", copy=False).view("<u2")
        # numpy is slow along a short axis, so few columns are stored one after another.
        return (quarters[:, :count].astype(np.float64, order="F" if count <= 8 else "C") + 0.5) / 65536

    def uniform(self, count: int) -> Floats:
        """(k, count) uniform numbers in [0, 1), 53 bits each."""
        return (self.words(count) >> np.uint64(11)).view(np.int64) * 2.0**-53

    def groups(self, count: int) -> Ints:
        """Each worker's fixed group, of `count`."""
        return (self.stream(GROUP_STREAM).uniform(1)[:, 0] * count).astype(np.int64)

    def turns(self) -> Floats:
        """Each worker's place in [0, 1) in the order in which plans admit them."""
        return self.stream(TURN_STREAM).uniform(1)[:, 0]
