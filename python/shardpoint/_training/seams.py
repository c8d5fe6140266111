"""Refuses a framework in which a class of ours would silently not be used."""

from collections.abc import Iterable

from shardpoint._errors import Error


def require(owner: object, names: Iterable[str], tested: str) -> None:
    """Checks that `owner` has these attributes, which it has in the version `tested`."""
    kind = owner if isinstance(owner, type) else type(owner)
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise Error(
            f"the installed `{kind.__qualname__}` lacks {', '.join(missing)}, which Shardpoint "
            f"relies on to save and resume; install {tested}, with which it is tested",
            "Unsupported",
        )


def is_overridden(value: object, name: str, base: type) -> bool:
    """Whether the method `name` of `value` is another than that of the class `base`."""
    method = getattr(value, name, None)
    return getattr(method, "__func__", method) is not getattr(base, name, None)


def refuse_engine(name: str, stock: str) -> Error:
    """The error for an engine that keeps the training state in a form of its own."""
    return Error(
        f"{name} keeps the weights and the optimizer's state where Shardpoint cannot reach them; "
        f"use {stock} with it, or shard with FSDP",
        "Unsupported",
    )


def refuse_each_node() -> Error:
    return Error(
        "each process saves only its part of a checkpoint, so `save_on_each_node` cannot work; "
        'if the hosts share no folder, give `checkpoint_options={"per_host": True}`',
        "Unsupported",
    )
