"""How the next token or block is chosen."""

import dataclasses
from typing import Annotated

from calm_jax._util.config import Bound, Count, NonNegative, Positive
from calm_jax.errors import InputError
from calm_jax.settings import common, readers
from calm_jax.settings.base import Help, Settings

MAX_CANDIDATES = 2**16
MAX_NEIGHBOURS = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class Distribution(Settings):
    """What our engine and a server both take. The names and their meanings are vLLM's."""

    temperature: Annotated[
        NonNegative,
        Help("Such as 0.7 or 1/3. 0 is the likeliest. CALM's is at most 1.", "T", readers.fraction),
    ] = 1.0
    top_k: Annotated[
        Count | None, Help("Where the model has logits, keep this many likeliest tokens.", "N")
    ] = None
    top_p: Annotated[
        float,
        Bound(lambda x: 0 < x <= 1, "above 0 and at most 1"),
        Help("Then keep the fewest tokens that hold this share of the probability.", "P"),
    ] = 1.0
    min_p: Annotated[
        float,
        Bound(lambda x: 0 <= x <= 1, "from 0 to 1"),
        Help("Then keep the tokens with this share of the likeliest one's probability.", "P"),
    ] = 0.0
    repetition_penalty: Annotated[
        Positive,
        Help("Above 1, it makes the tokens of the prompt and the reply less likely.", "R"),
    ] = 1.0
    presence_penalty: Annotated[
        float,
        Bound(lambda x: -2 <= x <= 2, "from -2 to 2"),
        Help("Is taken from a token's logit once the reply has it.", "P"),
    ] = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling(Distribution):
    """With the methods that only our own engine has."""

    candidates: Annotated[
        int | None,
        Bound(lambda n: 1 <= n <= MAX_CANDIDATES, f"from 1 to {MAX_CANDIDATES:,}"),
        Help("CALM's draws for a block below T = 1: 200, 16 by token, or 4096 if exact.", "N"),
    ] = None
    exact: Annotated[
        bool, Help("Give CALM the exact sampler, with `candidates` as its budget.")
    ] = False
    by_token: common.ByToken = False
    semantic: Annotated[
        int | None,
        Bound(lambda n: 1 <= n <= MAX_NEIGHBOURS, f"from 1 to {MAX_NEIGHBOURS} neighbours"),
        Help(
            "Semantic Sampling, which weighs each token together with its nearest embeddings, "
            "this many with its own. `top_k` is then 20 by default. Not for CALM.",
            "N",
        ),
    ] = None
    random_neighbours: Annotated[
        bool, Help("The control for `semantic`: random tokens take the nearest ones' weights.")
    ] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.by_token and self.exact:
            raise InputError("`exact` tempers whole blocks, and `by_token` tokens. Choose one.")
        if self.random_neighbours and not self.semantic:
            raise InputError("`random_neighbours` is the control for `semantic`. Give both.")
