"""Whole numbers that callers give."""

import operator
import os
from typing import Any

from lanewise.errors import Error


def checked_count(value: Any, name: str, least: int) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise Error(f"{name} must be a whole number, not {value!r}") from None
    if count < least:
        raise Error(f"{name} must be at least {least}, not {count}")
    return count


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count(threads: Any) -> int:
    """None means every core."""
    return usable_cores() if threads is None else checked_count(threads, "threads", 1)
