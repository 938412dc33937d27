"""Tells which packages a function's code comes from, through any decorators."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

OURS = __name__.partition(".")[0]


def wrappers_of(function: Any) -> Iterator[Any]:
    """Yields what calling `function` calls in turn, as far as decorators and partial functions tell."""
    while function is not None:
        if inspect.ismethod(function):
            function = function.__func__
        elif isinstance(function, functools.partial):
            yield from wrappers_of(function.func)
            function = vars(function).get("__wrapped__")
        else:
            yield function
            function = getattr(function, "__wrapped__", None)


def is_from(function: Any, packages: frozenset[str]) -> bool:
    """Whether all of a function's code was written in `packages`. Unlike its `__module__`, no wrapper copies that."""
    homes = (
        wrapper.__globals__.get("__name__", "") if inspect.isfunction(wrapper) else type(wrapper).__module__
        for wrapper in wrappers_of(function)
    )
    return all(home.partition(".")[0] in packages or home == "builtins" for home in homes)
