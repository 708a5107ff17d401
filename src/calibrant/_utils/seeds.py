"""Reproducible random number generators, and an integer hash function."""

from typing import Literal, get_args

import numpy as np

from calibrant._utils import limits
from calibrant._utils.arrays import Array

RandomStream = Literal["folds", "posterior", "test", "sample", "features", "bootstrap"]
# A stream's position determines its random numbers, so add new streams at the end.
_STREAM_IDS = {stream: stream_id for stream_id, stream in enumerate(get_args(RandomStream), 1)}


def check_seed(seed: int) -> int:
    """Return `seed` as an int, or raise ValueError if it is not an integer in [0, 2**63)."""
    return limits.check_integer(seed, "seed", 0, 2**63 - 1)


def make_rng(seed: int, stream: RandomStream, *entropy: int) -> np.random.Generator:
    """Return a generator that is determined by `seed`, `stream` and any additional `entropy`.

    Streams are independent, so drawing more numbers for one purpose does not change the results of another.
    """
    return np.random.default_rng([check_seed(seed), _STREAM_IDS[stream], *entropy])


def hash_uint64(keys: Array) -> Array:
    """Hash uint64 `keys` with the SplitMix64 finalizer, which is a bijection."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return keys
