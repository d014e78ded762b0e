"""Writes a stored model in another project's format."""

import json

import numpy as np
import safetensors.numpy
from jax.typing import DTypeLike

from calm_jax.io import huggingface, original
from calm_jax.io.llama import CONFIG_NAME
from calm_jax.io.load import model_folder, read_stored
from calm_jax.locks import exclusive
from calm_jax.paths import Path, is_file
from calm_jax.storage import make_folder, require_empty, write_atomically
from calm_jax.text.tokenizer import Tokenizer

FORMATS = {"original": original.write, "hf": huggingface.write}

_UNFINISHED = ".unfinished-export"


def export(path: Path, format: str, out: Path, dtype: DTypeLike | None = None) -> None:
    """The config comes last, so an export that was cut short does not load. It can be repeated."""
    stored, tokenizer = read_stored(path), Tokenizer.open(model_folder(path))
    checkpoints = FORMATS[format](stored, out)
    has_pad = tokenizer.pad < stored.config.vocab_size
    special_ids = {
        "bos_token_id": tokenizer.prefix[0] if tokenizer.prefix else None,
        "eos_token_id": tokenizer.eos,
        # PyTorch never trains the pad token's embedding, but it does read it.
        "pad_token_id": tokenizer.pad if has_pad else None,
    }
    with exclusive(out):
        if not is_file(out / _UNFINISHED):
            require_empty(out, "unfinished export")
        write_atomically(out / _UNFINISHED, "")
        for folder, (settings, tensors) in checkpoints.items():
            make_folder(folder)
            tensors = {
                name: np.ascontiguousarray(tensor, dtype) for name, tensor in tensors.items()
            }
            content = safetensors.numpy.save(tensors, metadata={"format": "pt"})
            write_atomically(folder / "model.safetensors", content)
            tokenizer.save(folder, with_pad=has_pad)
            stored_as = {"torch_dtype": next(iter(tensors.values())).dtype.name}
            text = json.dumps(settings | special_ids | stored_as, indent=2)
            write_atomically(folder / CONFIG_NAME, text + "\n")
        (out / _UNFINISHED).unlink()
