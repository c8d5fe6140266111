"""A directory with a checkpoint for each saved step."""

import contextlib
import logging
from collections.abc import Iterable, Mapping
from typing import Any, Self, SupportsFloat, Unpack

from shardpoint import _native
from shardpoint._api.options import (
    CheckpointerOptions,
    OnCommit,
    Partial,
    Path,
    RestoreOptions,
    RunSettings,
    checkpointer_settings,
    counts_by_metric,
    expand_path,
    metric_number,
    optional_whole_number,
    restore_args,
    save_options,
    seconds,
    whole_number,
)
from shardpoint._errors import Error
from shardpoint._native import SaveHandle
from shardpoint._process.exit import close_at_exit
from shardpoint._process.signals import Listener, parse_signals


class Run:
    """A directory with a checkpoint for each saved step of a training job.

    A run says when a step is due, saves it in the background, deletes the steps that no rule keeps,
    and finds the newest one to resume from. In a job of several processes, every process makes the
    same calls in the same order, except for `steps`, `path` and `metrics`.

    Use it in a `with` statement, or call `close`.

    >>> with Run("memory://example/run", keep_last=2) as run:
    ...     for step in (1, 2, 3):
    ...         handle = run.save(step, {"step": step})
    ...     run.wait()
    ...     run.steps(), run.restore()
    ([2, 3], {'step': 3})
    """

    __module__ = "shardpoint"

    def __init__(
        self,
        directory: Path,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_lowest: Mapping[str, int] | None = None,
        keep_highest: Mapping[str, int] | None = None,
        save_every_steps: int | None = None,
        save_every_seconds: float | None = None,
        save_on_signal: int | Iterable[int] = (),
        mirror: Path | None = None,
        keep_local: int | None = None,
        per_host: bool = False,
        peer_copies: int | None = None,
        zone: str | int | None = None,
        **options: Unpack[CheckpointerOptions],
    ) -> None:
        """Opens the run in `directory`, which need not exist yet.

        By default there is no `keep_` rule, and every step stays. With any, a step stays if some
        rule keeps it, and the newest always stays. By default there is no `save_` rule either, and
        `should_save` finds every step due.

        Args:
            directory: The run's directory or URL.
            keep_last: Keeps this many of the newest steps.
            keep_every: Keeps the steps whose number is a multiple of this.
            keep_lowest: Keeps the steps with the lowest values of a metric. `{"loss": 2}` keeps the
                two with the lowest `"loss"` among the `metrics` given to `save`.
            keep_highest: Keeps the steps with the highest values of a metric, in the same way.
            save_every_steps: Makes each step due whose number is a multiple of this.
            save_every_seconds: Makes a step due once this long has passed since the last save or
                restore.
            save_on_signal: A signal such as `signal.SIGTERM`, or several. When any process gets
                one, a step becomes due and `is_preempted` becomes true. The workers of
                `multiprocessing`, such as a data loader's, survive the signal. A signal that
                `should_save` has not reported takes its usual effect when the run closes. Open such
                a run on the main thread.
            mirror: A second directory or URL, such as a bucket, to which steps are copied in the
                background. The `keep_` rules above then apply to the mirror. Defaults to `None`.
            keep_local: With a mirror, how many of the newest steps stay in `directory`, beside
                those that are still to be copied. Defaults to `None`, which keeps the same steps as
                in the mirror.
            per_host: Whether each host has a `directory` of its own, on its disk or in `/dev/shm`.
                Each process then writes there, and its files are copied to other hosts before the
                save ends. Opening such a run waits for all processes, and needs
                `torch.distributed` or `jax.distributed`. Defaults to `False`.
            peer_copies: With `per_host`, how many other hosts get a copy of each file, and so how
                many hosts may be lost at once. Defaults to 1.
            zone: With `per_host`, the rack or zone of this host. Its copies go to hosts outside
                that. Defaults to `None`.
            options: Any option of `Checkpointer`, such as `budget` or `layout`.

        Raises:
            Error: An argument is invalid.
        """
        signals = parse_signals(save_on_signal)
        if not isinstance(per_host, bool):
            raise Error(f"`per_host` is {per_host!r}, but must be True or False")
        run_settings = RunSettings(
            optional_whole_number("keep_last", keep_last, 1),
            optional_whole_number("keep_every", keep_every, 1),
            counts_by_metric("keep_lowest", keep_lowest),
            counts_by_metric("keep_highest", keep_highest),
            optional_whole_number("save_every_steps", save_every_steps, 1),
            seconds("save_every_seconds", save_every_seconds),
            bool(signals),
            None if mirror is None else expand_path(mirror),
            optional_whole_number("keep_local", keep_local, 1),
            per_host,
            optional_whole_number("peer_copies", peer_copies),
            None if zone is None else str(zone).strip() or None,
        )
        native = self._native = _native.Run(
            expand_path(directory), run_settings, checkpointer_settings(**options)
        )
        close_at_exit(native)
        self._restored_step: int | None = None
        self._listener = Listener(signals, native, self) if signals else None

    def save(
        self,
        step: int,
        tree: Any,
        metrics: Mapping[str, SupportsFloat | None] | None = None,
        *,
        frozen: str | Iterable[str] | None = None,
        on_commit: OnCommit | None = None,
        check_replicas: bool = False,
        overlap: bool = False,
    ) -> SaveHandle:
        """Copies the arrays of `tree`, and saves them as a step while the program goes on.

        It first waits for the previous save. Once it returns, the arrays may be changed or donated.
        It saves whether or not `should_save` finds the step due.

        Args:
            step: The step's number, which must be higher than that of every step in the run.
            tree: The state to save. The package's overview says what a tree may hold.
            metrics: Numbers by name, for `keep_lowest` and `keep_highest`. An array with one
                element counts as a number. Each metric is stored from the first process that has a
                value for it. If a rule's metric is absent while another name is given, that is
                taken for a typing error and refused, so give the absent metric as `None`. Defaults
                to `None`, which leaves the step unmeasured.
            frozen: One or several parts of the tree that are not expected to change, as names such
                as `"model/encoder"` or patterns such as `"*/base_layer/*"`. The run stores their
                arrays once. Each save compares their digests, and writes again any that has
                changed. Every process gives the same names, even if it has no array there. Defaults
                to `None`.
            on_commit: A function that process 0 calls with the `SaveStats`, on another thread, once
                the checkpoint is durable. Defaults to `None`.
            check_replicas: Whether to compare all the data that several processes hold in common,
                and to fail if anything differs outside a `PerProcess`. Defaults to `False`, which
                compares only samples of the replicas that a DTensor or a JAX sharding declares.
            overlap: Whether to return before the parameters and the state of the tree's PyTorch
                optimizers are copied. That copy then runs beside the next forward and backward
                pass, and the next `step` waits for it. Until that step nothing else may write to
                those tensors: a write that PyTorch counts fails the save, but one through `.data`
                goes unseen. Defaults to `False`.

        Returns:
            A handle with which to wait for the save, watch it or cancel it.

        Raises:
            Error: The save could not start. A later failure is raised by the handle, or else by the
                next `save`, `wait` or `close`. The kind is `"Occupied"` if the run has this step or
                a later one.
        """
        # The metrics are converted inside the save, which tells the other processes if that fails.
        numbers = ((name, metric_number(name, value)) for name, value in (metrics or {}).items())
        names = [frozen] if isinstance(frozen, str) else list(frozen or ())
        options = save_options(on_commit, check_replicas, overlap)
        with options.overlap or contextlib.nullcontext():
            return self._native.save(whole_number("step", step), tree, numbers, names, options)

    def restore(
        self,
        step: int | None = None,
        like: Any = None,
        *,
        partial: Partial = False,
        fall_back: bool = False,
        **options: Unpack[RestoreOptions],
    ) -> Any:
        """Returns the tree of a step. Every process of the job restores the same step.

        Each `like` may ask for only a part, as a pipeline stage does. The restore is whole if the
        parts together cover the checkpoint.

        Args:
            step: The step's number. Defaults to `None`, which means the newest.
            like: A tree that says what to restore into, as in `shardpoint.restore`. Defaults to
                `None`, which returns everything as it was saved.
            partial: Whether there may be parts of the checkpoint that no process asks for. Defaults
                to `False`.
            fall_back: Whether to try earlier steps, one by one, if the newest is damaged. To train
                on from such a step, `rewind` to `restored_step`. It cannot be combined with `step`.
                Defaults to `False`.
            options: The other options of `shardpoint.restore`, except `budget` and `alone`.

        Returns:
            The restored tree. `restored_step` then has its number.

        Raises:
            Error: The kind is `"NotFound"` if the run is empty or lacks `step`. The other failures
                are those of `shardpoint.restore`.
        """
        if fall_back and step is not None:
            raise Error("`fall_back` begins at the newest step, so it takes no `step`")
        args = restore_args(like, partial, **options)
        self._restored_step, tree = self._native.restore(
            optional_whole_number("step", step), fall_back, args
        )
        return tree

    @property
    def restored_step(self) -> int | None:
        """The number of the step that `restore` last returned, or `None` before it has."""
        return self._restored_step

    def steps(self) -> list[int]:
        """Lists the committed steps. It does not wait for the save in flight.

        Returns:
            Their numbers, oldest first, with those that only the mirror has. The list is empty for
            a new run.
        """
        return self._native.steps()

    def metrics(self, step: int) -> dict[str, float | None]:
        """Reads the metrics that a committed step was saved with.

        Args:
            step: The step's number.

        Returns:
            Each metric's value by its name.

        Raises:
            Error: The kind is `"NotFound"` if the run lacks the step.
        """
        return dict(self._native.metrics(whole_number("step", step)))

    def path(self, step: int) -> str:
        """Says where a step's checkpoint lies in the run's directory, or would lie.

        Args:
            step: The step's number.

        Returns:
            A path or URL, which `shardpoint.restore` and the command line take.
        """
        return self._native.path(whole_number("step", step))

    def should_save(self, step: int) -> bool:
        """Says whether a step is due by the run's `save_` rules.

        Call it once for every step, in every process. With `save_every_seconds` or
        `save_on_signal`, the processes wait for each other in some of these calls.

        Args:
            step: The step's number.

        Returns:
            The same answer in every process. It is never true for the step that the run resumed
            from.
        """
        return self._native.should_save(whole_number("step", step))

    def is_preempted(self) -> bool:
        """Says whether `should_save` has seen one of the `save_on_signal` signals in any process.

        Returns:
            True in every process from the same step on. Save that step, and stop.
        """
        return self._native.is_preempted()

    def delete(self, step: int) -> None:
        """Removes one step, even the newest. Its files are deleted in the background.

        Args:
            step: The step's number.

        Raises:
            Error: The step cannot be removed, for example because the run did not write it.
        """
        self._native.delete(whole_number("step", step))

    def rewind(self, step: int) -> list[int]:
        """Removes every step after `step`, so that those can be saved again.

        Args:
            step: The number of the step that becomes the newest.

        Returns:
            The numbers of the steps that were removed.
        """
        return self._native.rewind(whole_number("step", step))

    def warm(self, tree: Any) -> None:
        """Allocates the memory for saves of `tree` now, so that the first is as quick as the rest.

        Args:
            tree: A tree with the same arrays as those that will be saved. Nothing is written.
        """
        self._native.warm(tree)

    def wait(self) -> None:
        """Blocks until the save in flight, the copies to the mirror and the deletions have ended.

        Raises:
            Error: One of them has failed, and nothing has raised that yet.
        """
        self._native.wait()

    def close(self) -> None:
        """Waits as `wait` does, stops the threads, frees the memory and gives the signals back.

        Leaving a `with` statement calls it. Calling it again does nothing.

        Raises:
            Error: Work in the background has failed, and nothing has raised that yet.
        """
        try:
            self._native.close()
        except Error as error:
            # After a misuse, such as a call from `on_commit`, the run is still open.
            if self._listener and error.kind != "Misuse":
                if self._listener.has_pending():
                    # The signal may end the process before anybody sees the exception.
                    logging.getLogger("shardpoint").error("%s", error)
                self._listener.release()
            raise
        if self._listener:
            self._listener.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
