"""Checks the arguments of the public calls, and packs them for the native module.

Rust reads the fields of these named tuples by name.
"""

import functools
import numbers
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

from shardpoint._core.framework import ALONE, FRAMEWORKS, Job, adapter_named, current_job, watch
from shardpoint._core.overlap import Overlap, wait_for_copies
from shardpoint._errors import Error
from shardpoint._frameworks.torch import TORCH
from shardpoint._native import SaveStats
from shardpoint._tree.targets import TargetFactory

Path = str | os.PathLike[str]
OnCommit = Callable[[SaveStats], object]
Work = Callable[[], object]
Partial = bool | Sequence[str]


class CheckpointerOptions(TypedDict, total=False):
    """The keyword arguments that `shardpoint.Checkpointer` describes."""

    budget: int | str | None
    budget_share: float
    layout: Literal["zarr", "packed", "orbax", "safetensors"]
    max_file_size: int | str | None
    compression: Literal["zstd", "blosc"] | None
    alone: bool
    process_group: Any
    io_threads: int | None
    arrival_timeout: float | None
    liveness_timeout: float | None
    request_timeout: float | None
    retry_timeout: float | None


class RestoreOptions(TypedDict, total=False):
    """The keyword arguments that `shardpoint.restore` describes."""

    saved_as: Mapping[str, str] | Callable[[str], str | None] | None
    allow_growth: bool
    allow_cast: bool
    allow_missing: bool
    choose: int | None
    framework: Literal["numpy", "torch", "jax"] | None
    on_host: bool


class CheckpointerSettings(NamedTuple):
    budget: str | None
    budget_share: float
    layout: str
    max_file_size: str | None
    compression: str | None
    io_threads: int | None
    arrival_timeout: float | None
    liveness_timeout: float | None
    request_timeout: float | None
    retry_timeout: float | None
    job: Job | None
    # Tells this checkpointer's messages from those of the job's others. 0 means no number.
    serial: int = 0


class RunSettings(NamedTuple):
    keep_last: int | None
    keep_every: int | None
    keep_lowest: list[tuple[str, int]]
    keep_highest: list[tuple[str, int]]
    save_every_steps: int | None
    save_every_seconds: float | None
    is_preemptible: bool
    mirror: Path | None
    keep_local: int | None
    per_host: bool
    peer_copies: int | None
    zone: str | None


class RestoreArgs(NamedTuple):
    like: Any
    # The argument `partial` is one of these two.
    partial: bool
    may_omit: list[str]
    # The argument `saved_as` is one of these two.
    saved_as: dict[str, str]
    rename: Callable[[str], str | None] | None
    allow_growth: bool
    allow_cast: bool
    allow_missing: bool
    choose: int | None
    new_target_factory: Callable[[], TargetFactory]


class SaveOptions(NamedTuple):
    on_commit: OnCommit | None
    additional_work: Work | None
    check_replicas: bool
    overwrite: bool
    overlap: Overlap | None


def whole_number(name: str, number: int, least: int = 0) -> int:
    """Checks an integer argument, which may be one of NumPy, PyTorch or JAX."""
    try:
        checked = operator.index(number)
    except TypeError:
        checked = -1
    if not least <= checked < 1 << 64:
        raise Error(f"`{name}` is {number!r}, but must be a whole number from {least}")
    return checked


def optional_whole_number(name: str, number: int | None, least: int = 0) -> int | None:
    return None if number is None else whole_number(name, number, least)


def seconds(name: str, number: float | None) -> float | None:
    if number is not None and not isinstance(number, numbers.Real):
        raise Error(f"`{name}` is {number!r}, but must be a number of seconds")
    return number


def counts_by_metric(name: str, counts: Mapping[str, int] | None) -> list[tuple[str, int]]:
    if not isinstance(counts, Mapping | None):
        raise Error(f'`{name}` is {counts!r}, but must be a count by metric, as in {{"loss": 1}}')
    return [(metric, whole_number(name, count)) for metric, count in (counts or {}).items()]


def metric_number(name: str, value: Any) -> float | None:
    """Converts a metric, which may be an array of any framework with one element."""
    if value is None:
        return None
    for framework in FRAMEWORKS.values():
        framework.check_metric(name, value)
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError) as cause:
        raise Error(f"the metric {name!r} is not a number: {cause}") from cause


def _size_text(size: float | str | None) -> str | None:
    if size is None:
        return None
    return f"{size:.0f}" if isinstance(size, float) else str(size)


def _refuse_unknown(unknown: dict[str, object]) -> None:
    if "overlap" in unknown:
        raise TypeError("only `Run.save` and `Checkpointer.save_in_background` take `overlap`")
    if unknown:
        raise TypeError(f"there is no option {', '.join(map(repr, unknown))}")


def expand_path(path: Path) -> str:
    """Expands `~`, since no shell has seen a path that comes from a configuration."""
    return os.path.expanduser(path)


def checkpointer_settings(
    connect: bool = True,
    /,
    *,
    budget: int | str | None = None,
    budget_share: float = 1.0,
    layout: str = "packed",
    max_file_size: int | str | None = None,
    compression: str | None = None,
    alone: bool = False,
    process_group: Any = None,
    io_threads: int | None = None,
    arrival_timeout: float | None = None,
    liveness_timeout: float | None = None,
    request_timeout: float | None = None,
    retry_timeout: float | None = None,
    **unknown: object,
) -> CheckpointerSettings:
    """Checks `CheckpointerOptions`. A checkpointer that only restores need not `connect`."""
    _refuse_unknown(unknown)
    if not isinstance(layout, str):
        raise Error(f'`layout` is {layout!r}, but must be a name such as "packed" or "zarr"')
    if not isinstance(compression, str | None):
        raise Error(f'`compression` is {compression!r}, but must be "blosc", "zstd" or None')
    if not isinstance(budget_share, numbers.Real):
        raise Error(f"`budget_share` is {budget_share!r}, but must be a number")
    if alone:
        job: Job | None = ALONE
    elif process_group is not None:
        job = TORCH.job_of(process_group, connect)
    else:
        job = current_job(connect)
    return CheckpointerSettings(
        budget=_size_text(budget),
        budget_share=float(budget_share),
        layout=layout,
        max_file_size=_size_text(max_file_size),
        compression=compression,
        job=job,
        io_threads=optional_whole_number("io_threads", io_threads),
        arrival_timeout=seconds("arrival_timeout", arrival_timeout),
        liveness_timeout=seconds("liveness_timeout", liveness_timeout),
        request_timeout=seconds("request_timeout", request_timeout),
        retry_timeout=seconds("retry_timeout", retry_timeout),
    )


def save_options(
    on_commit: OnCommit | None,
    check_replicas: bool,
    overlap: bool = False,
    overwrite: bool = False,
    additional_work: Work | None = None,
) -> SaveOptions:
    for name, function in [("on_commit", on_commit), ("additional_work", additional_work)]:
        if function is not None and not callable(function):
            raise Error(f"`{name}` is {function!r}, which cannot be called")
    return SaveOptions(
        on_commit=on_commit,
        additional_work=additional_work,
        check_replicas=bool(check_replicas),
        overwrite=bool(overwrite),
        overlap=Overlap(watch) if overlap else None,
    )


def restore_args(
    like: Any,
    partial: Partial,
    *,
    saved_as: Mapping[str, str] | Callable[[str], str | None] | None = None,
    allow_growth: bool = False,
    allow_cast: bool = False,
    allow_missing: bool = False,
    choose: int | None = None,
    framework: str | None = None,
    on_host: bool = False,
    **unknown: object,
) -> RestoreArgs:
    _refuse_unknown(unknown)
    if isinstance(partial, str):
        partial = [partial]
    if like is None and (saved_as or allow_growth or allow_cast or allow_missing):
        raise Error("`saved_as` and the options that allow something need a `like`")
    if framework is not None:
        # A framework that is unknown or not installed fails before anything is read.
        adapter_named(framework)
    if like is not None:
        # The restore may fill tensors that a save of another checkpointer has yet to copy.
        wait_for_copies()
    return RestoreArgs(
        like=like,
        partial=not isinstance(partial, Sequence) and bool(partial),
        may_omit=list(partial) if isinstance(partial, Sequence) else [],
        saved_as={} if callable(saved_as) else dict(saved_as or {}),
        rename=saved_as if callable(saved_as) else None,
        allow_growth=bool(allow_growth),
        allow_cast=bool(allow_cast),
        allow_missing=bool(allow_missing),
        choose=optional_whole_number("choose", choose),
        new_target_factory=functools.partial(TargetFactory, framework, bool(on_host)),
    )
