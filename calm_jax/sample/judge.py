"""A token model as a verifier."""

import math
from typing import Self

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from calm_jax._util.paths import PathLike
from calm_jax.core.types import exact_products
from calm_jax.errors import InputError
from calm_jax.io.load import load
from calm_jax.models import Model, Transformer
from calm_jax.models.base import computes_in
from calm_jax.text.tokenizer import Tokenizer

PROMPT = "Question: {question}\nAnswer: {text}\nIs this answer correct, Yes or No?\nReply:"
REPLIES = " Yes", " No"

_SHORTEST = 32  # tokens, to which a prompt is padded


@jax.jit
def _chance_of_yes(
    model: Transformer, tokens: Int[Array, "n"], length: Int[Array, ""], replies: Int[Array, "2"]
) -> Float[Array, ""]:
    return jax.nn.softmax(model.logits(model(tokens[None])[0, length - 1])[replies])[0]


class Judge:
    """Asks whether an attempt is correct, and scores it P(Yes) / (P(Yes) + P(No)).

    It reads one attempt at a time, so that a score does not depend on the others.
    """

    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        if not isinstance(model, Transformer):
            raise InputError("A verifier needs logits. Give `verifier` a token model.")
        yes, no = tokenizer.encode_sequels(REPLIES)
        parting = [place for place, (a, b) in enumerate(zip(yes, no, strict=False)) if a != b]
        if not parting:
            raise InputError("The verifier's tokenizer cannot tell Yes from No. Choose another.")
        self.model = model
        self._tokenizer = tokenizer
        self.programs: dict[int, jax.stages.Compiled] = {}  # by the padded length
        self._common = yes[: parting[0]]  # such as a space that is a token of its own
        self._replies = np.array([yes[parting[0]], no[parting[0]]], np.int32)

    @classmethod
    def open(cls, name: PathLike, dtype: str | None = None) -> Self:
        loaded = load(name, dtype=dtype)
        return cls(loaded.model, loaded.tokenizer)

    def compile(self, question: str, texts: list[str]) -> None:
        for text in texts:
            ids = self._encoded(question, text)
            if len(ids) <= self.model.context:
                self._program(self._padded(ids))

    def __call__(self, question: str, texts: list[str]) -> list[float]:
        return [self._score(self._encoded(question, text)) for text in texts]

    def _score(self, ids: list[int]) -> float:
        if len(ids) > self.model.context:
            return math.nan
        padded = self._padded(ids)
        return float(self._program(padded)(self.model, padded, np.int32(len(ids)), self._replies))

    def _encoded(self, question: str, text: str) -> list[int]:
        prompt = PROMPT.format(question=question, text=text.strip())
        return self._tokenizer.encode(prompt) + self._common

    def _padded(self, ids: list[int]) -> np.ndarray:
        size = max(2 ** (len(ids) - 1).bit_length(), _SHORTEST)
        return np.pad(np.array(ids, np.int32), (0, min(size, self.model.context) - len(ids)))

    def _program(self, padded: np.ndarray) -> jax.stages.Compiled:
        if len(padded) not in self.programs:
            with exact_products(computes_in(self.model)):
                lowered = _chance_of_yes.lower(self.model, padded, np.int32(1), self._replies)
                self.programs[len(padded)] = lowered.compile()
        return self.programs[len(padded)]
