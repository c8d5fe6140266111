"""The seam between the package and a framework.

To add a framework, make a folder in `_frameworks` whose `__init__.py` has a subclass of
`Framework`, register that in `_frameworks/__init__.py`, and add its name to the type of
`RestoreOptions.framework`. Only `is_array` and `import_adapter` are required.

Every framework is registered whether or not it is installed, and `import shardpoint` imports none
but NumPy. So a method looks for its framework in `sys.modules`: if the program has not imported
the framework, no value can belong to it.
"""

import abc
import functools
import importlib
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from shardpoint._core.arrays import ArrayAdapter
from shardpoint._core.nodes import EncodedValue, Members
from shardpoint._core.overlap import Overlap, Watch
from shardpoint._core.state import StateHandler
from shardpoint._errors import Error


class KeyValueStore(Protocol):
    """The store through which a job's processes talk. No call waits for another process."""

    def put(self, key: str, value: bytes) -> None: ...
    def get(self, key: str) -> bytes | None: ...
    def delete(self, key: str) -> None: ...


class Transport(Protocol):
    """Sends the bytes of arrays between a job's processes, as Rust's trait of this name says.

    A message is the `size` bytes at `address`, which are valid only until the call returns.
    """

    def connect(self, name: str) -> None: ...
    def send(self, to: int, tag: int, address: int, size: int) -> None: ...
    def receive(self, sender: int | None, tag: int, address: int, size: int) -> None: ...
    def abort(self) -> None: ...


class Job(NamedTuple):
    """This process's place in the training job, and its means to reach the others."""

    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]
    store: KeyValueStore | None = None
    transport: Transport | None = None


ALONE = Job(0, 1)


class Framework(abc.ABC):
    """Tells the package about one framework's arrays, other objects and training job.

    `_tree.classify` offers each node of a tree to `is_array`, `encode_value`, `open_stateful` and
    `open_container`. The defaults say that the node is not this framework's.
    """

    # The name of the module to import. It is stored with each array, so it never changes.
    name: str
    # The extras in pyproject.toml give the same version.
    oldest_version: str | None = None
    # By the `class_name` that `encode_value` gives, a function that makes the value again from the
    # framework's module and the value's parts.
    value_makers: Mapping[str, Callable[..., Any]] = {}

    @abc.abstractmethod
    def is_array(self, value: object) -> bool:
        """Whether `value` is one of its arrays. The answer must depend only on the class."""

    @abc.abstractmethod
    def import_adapter(self) -> ArrayAdapter:
        """Imports the framework, and returns what reaches the memory of its arrays."""

    def encode_value(self, value: Any) -> EncodedValue | None:
        """Takes apart one of its ordinary values, such as a dtype or a random generator."""
        return None

    def open_stateful(
        self, value: Any, read: Callable[[], Any], load: Callable[[Any], object], is_like: bool
    ) -> tuple[Any, StateHandler] | None:
        """Returns the state and the handler of an object that needs special care.

        `read` and `load` are the object's own methods, such as `state_dict` and `load_state_dict`.
        """
        return None

    def open_container(self, node: object, is_like: bool) -> Members | None:
        """Takes apart a container whose class is registered with the framework."""
        return None

    def watch(self, overlap: Overlap) -> Watch | None:
        """Returns the memory of a tree's objects that a save may read after its call."""
        return None

    def is_generator(self, value: object) -> bool:
        """Whether `value` is one of its random generators, with `get_state` and `set_state`."""
        return False

    def global_generator(self) -> Any:
        """Returns its global random generator, if it has one."""
        return None

    def check_metric(self, name: str, value: Any) -> None:
        """Raises an error if converting `value` to a number would give the wrong one."""
        return None

    def current_job(self, connect: bool) -> Job | None:
        """Returns the job, if the program has begun one. Only `connect` gives it a store."""
        return None

    def check_version(self) -> None:
        """Raises an error if the framework is too old. It imports it, so call it only if needed."""
        if self.oldest_version is not None:
            _check_version(self.name, self.oldest_version)

    @functools.cached_property
    def adapter(self) -> ArrayAdapter:
        try:
            self.check_version()
            return self.import_adapter()
        except ModuleNotFoundError as cause:
            if cause.name != self.name:
                raise
            message = f'it needs {self.name}; install that, or give `like` or `framework="numpy"`'
            raise Error(message, "Unsupported") from cause


# The registered frameworks by name. `_frameworks` fills it in.
FRAMEWORKS: dict[str, Framework] = {}


def register(framework: Framework) -> None:
    FRAMEWORKS[framework.name] = framework


def adapter_named(name: str) -> ArrayAdapter:
    if not isinstance(name, str) or name not in FRAMEWORKS:
        raise Error(f"there is no framework {name!r}; give one of {', '.join(FRAMEWORKS)}")
    return FRAMEWORKS[name].adapter


def adapter_of(value: object) -> ArrayAdapter | None:
    """Returns `None` if `value` is no framework's array."""
    for framework in FRAMEWORKS.values():
        if framework.is_array(value):
            return framework.adapter
    return None


def current_job(connect: bool) -> Job | None:
    """Returns the job of the last registered framework that has one.

    `None` means that the launcher's variables decide.
    """
    for framework in reversed(FRAMEWORKS.values()):
        if job := framework.current_job(connect):
            return job
    return None


def watch(overlap: Overlap) -> Watch | None:
    """Returns the watch of the first framework that has one."""
    return next(filter(None, (own.watch(overlap) for own in FRAMEWORKS.values())), None)


def _release(version: str) -> list[int]:
    """The leading numbers of a version, so that a vendor's "2.6.0a0+ecf3bae" counts as 2.6.0."""
    numbers = re.match(r"[\d.]*", version)
    return [int(number) for number in re.findall(r"\d+", numbers[0] if numbers else "")]


@functools.cache
def _check_version(name: str, oldest: str) -> None:
    found = str(importlib.import_module(name).__version__)
    if _release(found) < _release(oldest):
        message = f"Shardpoint needs {name} {oldest} or later, but this is {found}"
        raise Error(f'{message}; run `pip install "{name}>={oldest}"`', "Unsupported")
