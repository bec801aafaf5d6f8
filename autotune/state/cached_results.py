"""What an `lru_cache` holds, which it shows only to the collector."""

import gc
from typing import Any

from autotune.state.values import FEW, is_plain

Results = list[tuple[str, object]]  # each with the plain ones of its arguments, as text


def few_results_of(function: Any) -> Results:
    """None of a cache that has many, which are samples."""
    return [(_plain_parts(key), result) for key, result in _few_items_of(function)]


def _few_items_of(function: Any) -> list[tuple[object, object]]:
    info = function.cache_info()
    if not 0 < info.currsize <= FEW:
        return []
    held = [one for one in gc.get_referents(function) if one is not vars(function)]
    if info.maxsize is None:
        return list(next(one for one in held if type(one) is dict).items())
    # Its links come first, and give their own class after each key and result.
    held = [one for one in held if not _is_of_the_cache(one)]
    return list(zip(held[: 2 * info.currsize : 2], held[1::2], strict=False))


def _is_of_the_cache(value: object) -> bool:
    return type(value) is type and value.__name__ in ("_lru_cache_wrapper", "_lru_list_elem")


def _plain_parts(key: object) -> str:
    return ", ".join(map(repr, filter(is_plain, key if type(key) is tuple else [key])))


def are_still_held(function: Any, results: Results) -> bool:
    return {id(one) for _, one in results} == {id(one) for _, one in _few_items_of(function)}
