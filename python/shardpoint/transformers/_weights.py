"""Decides which models Shardpoint saves as a folder, and which the trainer must save itself."""

from pathlib import Path
from typing import Any

import transformers

from shardpoint._training.seams import is_overridden

# The packages whose `save_pretrained` writes what Shardpoint's folders have.
_KNOWN_PACKAGES = ("transformers.modeling_utils", "peft.peft_model")


def why_not_ours(trainer: Any) -> str | None:
    """Says why the weights need other code than ours, if they do."""
    if is_overridden(trainer, "_save", transformers.Trainer):
        return "the trainer has a `_save` of its own"
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    save = getattr(model, "save_pretrained", None)
    if save is not None and getattr(save, "__module__", None) not in _KNOWN_PACKAGES:
        if isinstance(model, transformers.PreTrainedModel):
            return "the model has a `save_pretrained` of its own"
    if set(getattr(model, "peft_config", None) or ()) - {"default"}:
        return "the model has an adapter with a name, which gets a folder of its own"
    return None


def why_not_in_step(trainer: Any, has_own_load: bool) -> str | None:
    """Says why a step of a run must have the weights as the trainer's files, if it must."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if has_own_load:
        return "the trainer has its own code to load them"
    if getattr(model, "is_quantized", False):
        return "the model is quantized"
    is_sharded = any(hasattr(own, "device_mesh") for own in model.parameters())
    if getattr(model, "peft_config", None) and not is_sharded:
        return "a step would otherwise hold the whole model beside its adapter"
    return None


def share_of_budget(trainer: Any) -> float:
    """The share of a checkpoint's bytes that its weights have, with two moments for each."""
    parameters = list(trainer.model.parameters())
    trained = sum(own.numel() for own in parameters if own.requires_grad)
    has_adapters = getattr(trainer.model, "peft_config", None)
    saved = trained if has_adapters else sum(own.numel() for own in parameters)
    moments = 0 if trainer.args.save_only_model else 2 * trained
    return min(max(saved / max(saved + moments, 1), 0.1), 0.9)


def has_stock_fsdp_files(folder: Path) -> bool:
    return any(folder.glob("pytorch_model_fsdp*"))
