"""Makes a tree of all that the stock `save_state` saves, and loads one."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from accelerate.data_loader import IterableDatasetShard, SeedableRandomSampler

from shardpoint._errors import Error
from shardpoint._frameworks.torch.names_only import ParameterNames
from shardpoint._training import random_state
from shardpoint._tree.per_process import PerProcess


def _numbered(name: str, values: Iterable[Any]) -> dict[str, Any]:
    """Names values as the stock class names its files: `model`, `model_1` and so on."""
    return {f"{name}_{number}" if number else name: own for number, own in enumerate(values)}


def _is_fsdp(accelerator: Any) -> bool:
    """Under FSDP, the stock class gives hooks no models to take over."""
    return bool(accelerator.distributed_type == "FSDP")


def is_sharded(accelerator: Any) -> bool:
    """Whether a save needs every process."""
    parameters = (own for model in accelerator._models for own in model.parameters())
    return _is_fsdp(accelerator) or any(hasattr(own, "device_mesh") for own in parameters)


def _objects(accelerator: Any) -> dict[str, Any]:
    """The objects that are loaded in place, but for the models."""
    optimizers = (getattr(own, "optimizer", own) for own in accelerator._optimizers)
    schedulers = (getattr(own, "scheduler", own) for own in accelerator._schedulers)
    objects = _numbered("optimizer", optimizers) | _numbered("scheduler", schedulers)
    if accelerator.scaler is not None:
        objects["scaler"] = accelerator.scaler
    return objects | _numbered("custom", accelerator._custom_objects)


def _loaders(accelerator: Any) -> dict[str, Any]:
    loaders = _numbered("loader", accelerator._dataloaders).items()
    return {key: own for key, own in loaders if getattr(own, "use_stateful_dataloader", False)}


def _samplers(accelerator: Any) -> dict[str, Any]:
    loaders = _numbered("sampler", accelerator._dataloaders).items()
    shards = {key: own for key, own in loaders if isinstance(own.dataset, IterableDatasetShard)}
    samplers = {key: own.get_sampler() for key, own in shards.items()}
    return {key: own for key, own in samplers.items() if isinstance(own, SeedableRandomSampler)}


def _names(accelerator: Any, models: dict[str, Any]) -> dict[str, Any]:
    """Lets the optimizers find the parameters of the models that are not themselves in the tree."""
    every = _numbered("model", accelerator._models).items()
    return {
        f"names_of_{key}": {} if models.get(key) is own else ParameterNames(own, key)
        for key, own in every
    }


def _models_after_hooks(accelerator: Any, hook_folder: Path) -> dict[str, Any]:
    """Runs the hooks, which may take a model's weights out of the list or change them."""
    models = _numbered("model", accelerator._models)
    hooks = list(accelerator._save_model_state_pre_hook.values())
    if not hooks:
        return models
    states = {} if _is_fsdp(accelerator) else {key: own.state_dict() for key, own in models.items()}
    originals = {key: dict(state) for key, state in states.items()}
    weights = list(states.values())
    for hook in hooks:
        hook(accelerator._models, weights, str(hook_folder))
    if _is_fsdp(accelerator):
        return models
    keys = {id(state): key for key, state in states.items()}
    left = {}
    for by_position, state in _numbered("model", weights).items():
        key = keys.get(id(state), by_position)
        before = originals.get(key, {})
        is_same = state.keys() == before.keys() and all(state[k] is before[k] for k in before)
        left[key] = models[key] if is_same else state
    return left


def to_save(accelerator: Any, hook_folder: Path) -> dict[str, Any]:
    models = _models_after_hooks(accelerator, hook_folder)
    tree = models | _objects(accelerator)
    for key, loader in _loaders(accelerator).items():
        tree[key] = PerProcess(loader.state_dict())
    for key, sampler in _samplers(accelerator).items():
        tree[key] = {"epoch": sampler.epoch, "initial_seed": sampler.initial_seed}
    tree |= {"step": accelerator.step, "random": random_state.to_save()}
    tree |= _names(accelerator, models)
    return tree


def is_saved_by_main(accelerator: Any, about: dict[str, Any]) -> bool:
    """Whether the main process of a job like this one has saved by itself, and stands for all."""
    return bool(about["saved_for"] == accelerator.num_processes)


def load(
    accelerator: Any,
    hook_folder: Path,
    restore: Callable[..., Any],
    about: dict[str, Any],
    is_strict: bool,
) -> None:
    """`restore` takes a `like` and options, and restores the saved tree."""
    parts = about["parts"]
    saved_count = sum(key.startswith("custom") for key in parts)
    if saved_count != len(accelerator._custom_objects):
        raise Error(
            f"{hook_folder.name!r} was saved with {saved_count} registered objects, and this job "
            f"has {len(accelerator._custom_objects)}; register the same, in the same order",
            "Mismatch",
        )
    left = [] if _is_fsdp(accelerator) else list(accelerator._models)
    for hook in accelerator._load_model_state_pre_hook.values():
        hook(left, str(hook_folder))
    models = {
        key: own
        for key, own in _numbered("model", accelerator._models).items()
        if _is_fsdp(accelerator) or any(own is other for other in left)
    }
    loaders = {key: own for key, own in _loaders(accelerator).items() if key in parts}
    samplers = _samplers(accelerator)
    like = models | _objects(accelerator) | dict.fromkeys([*samplers, "step"])
    like |= {key: PerProcess(None, choose="keep") for key in loaders}
    like["random"] = random_state.like()
    like |= {key: own for key, own in _names(accelerator, models).items() if key in parts}
    unwanted = [key for key in [*parts, "about"] if key not in like]
    saved = restore(
        like,
        partial=unwanted if is_strict else True,
        allow_cast=True,
        allow_missing=not is_strict,
        choose=0,
    )
    accelerator.step = saved["step"]
    for key, sampler in samplers.items():
        vars(sampler).update(saved[key])
    for key, loader in loaders.items():
        if saved[key] is not None:
            loader.load_state_dict(saved[key])
        else:
            logging.getLogger("shardpoint").warning(
                "a job of another size saved the checkpoint, so a data loader begins a new epoch"
            )
    if accelerator.is_main_process or not is_saved_by_main(accelerator, about):
        random_state.load(saved["random"])
