"""Writes a stored model in another project's format."""

import contextlib
import json
from collections.abc import Iterator

import numpy as np
import safetensors.numpy
from jax.typing import DTypeLike

from calm_jax._store.locks import exclusive
from calm_jax._store.storage import make_folder, require_empty, write_atomically
from calm_jax._util.paths import Path, PathLike, absolute, as_path, is_file
from calm_jax._util.results import LooseResult
from calm_jax.errors import InputError
from calm_jax.io import huggingface, original
from calm_jax.io.llama import CONFIG_NAME
from calm_jax.io.load import locate, model_folder, read_stored
from calm_jax.text.tokenizer import Tokenizer

FORMATS = {"original": original.write, "hf": huggingface.write}


@contextlib.contextmanager
def new_folder(out: Path, job: str, source: Path) -> Iterator[None]:
    """Takes `out` if it is empty, or holds what the same kind of `job` left unfinished."""
    mark = out / f".unfinished-{job}"
    if f"{absolute(model_folder(source))}/".startswith(f"{absolute(out)}/"):
        raise InputError(f"{out} holds the model that is read. Choose another `out`.")
    with exclusive(out):
        if not is_file(mark):
            require_empty(out, f"unfinished {job}")
        write_atomically(mark, "")
        yield
        mark.unlink()


def export(
    model: PathLike, out: PathLike, *, format: str, dtype: DTypeLike | None = None
) -> LooseResult:
    """Writes a model for other programs, as `calm export` does.

    The config comes last, so an export that was cut short does not load. It can be repeated.

    Args:
        model: Anything that `load` takes.
        out: A new or empty folder.
        format: "original" for the authors' PyTorch code, or "hf" for `transformers`.
        dtype: By default the one that the weights are stored in.

    Returns:
        The folder's `path`.

    Example:
        ```python
        calm_jax.export("runs/token", "exports/token", format="hf", dtype="bfloat16")
        ```
    """
    if format not in FORMATS:
        raise InputError(f"`format` is {' or '.join(FORMATS)}, not {format!r}.")
    path, out = locate(model), as_path(out)
    stored, tokenizer = read_stored(path).expanded(), Tokenizer.open(model_folder(path))
    checkpoints = FORMATS[format](stored, out)
    special_ids = huggingface.special_ids(stored, tokenizer)
    with new_folder(out, "export", path):
        for folder, (settings, tensors) in checkpoints.items():
            make_folder(folder)
            tensors = {
                name: np.ascontiguousarray(tensor, dtype) for name, tensor in tensors.items()
            }
            content = safetensors.numpy.save(tensors, metadata={"format": "pt"})
            write_atomically(folder / "model.safetensors", content)
            tokenizer.save(folder, with_pad=special_ids["pad_token_id"] is not None)
            stored_as = {"torch_dtype": next(iter(tensors.values())).dtype.name}
            text = json.dumps(settings | special_ids | stored_as, indent=2)
            write_atomically(folder / CONFIG_NAME, text + "\n")
    return LooseResult({"path": str(out)})
