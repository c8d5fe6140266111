"""The two states, kept as safetensors files so that Rust reads the same values."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

Arrays = dict[str, Any]


def gpt2_adam() -> Arrays:
    """GPT-2's real weights and two made-up Adam moments for each: 480 arrays, 1.64 GB."""
    generator, state = np.random.default_rng(0), {}
    weights = load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))
    for name, weight in weights.items():
        noise = generator.standard_normal(weight.shape, dtype=np.float32)
        state[f"params.{name}"] = weight
        state[f"mu.{name}"] = noise * np.float32(1e-3)
        state[f"nu.{name}"] = np.square(noise) * np.float32(1e-6)
    return state


def many_small() -> Arrays:
    """5,000 arrays of 4 KiB: the cost of an array, with that of its bytes taken away."""
    generator = np.random.default_rng(0)
    return {f"expert_{i}.bias": generator.standard_normal(1024, np.float32) for i in range(5000)}


def file_of(build: Callable[[], Arrays], directory: Path) -> Path:
    file = directory / f"{build.__name__}.safetensors"
    if not file.exists():
        directory.mkdir(parents=True, exist_ok=True)
        save_file(build(), file.with_suffix(".draft"))
        file.with_suffix(".draft").rename(file)
    return file
