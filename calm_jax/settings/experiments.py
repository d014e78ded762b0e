"""What a sweep, a study and a comparison of learning are asked to do."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

from calm_jax._util.config import Bound, Count, Natural
from calm_jax._util.overrides import Overrides
from calm_jax._util.types import PathLike
from calm_jax.settings import common, readers
from calm_jax.settings.base import Help, Settings


def _overrides(text: str, metavar: str = "[KEY=VALUE]...") -> Help:
    return Help(text, metavar, repeats=True, is_argument=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CommonKeys(Settings):
    """Overrides that have flags of their own."""

    batch_size: Annotated[
        Count | None,
        Help("A sweep's windows in a step, or a study's most attempts at a time.", "N"),
    ] = None
    seed: Annotated[Natural | None, Help("By default the config's, or 0.", "N")] = None
    dtype: common.Dtype = None


@dataclasses.dataclass(frozen=True)
class Sweeping(CommonKeys):
    sweep: Annotated[
        PathLike,
        Help(
            "A shipped sweep such as tiny-head, a sweep's file, or a config to vary.",
            is_argument=True,
        ),
    ]
    data: Annotated[
        PathLike | Sequence[PathLike],
        Help("A prepared folder, or several to mix.", "DIR", repeats=True),
    ] = ()
    out: Annotated[PathLike | None, Help("The sweep's folder. One that exists resumes.", "DIR")] = (
        None
    )
    _: dataclasses.KW_ONLY
    overrides: Annotated[
        Overrides,
        _overrides("Changes. One with several values is an axis.", "[KEY=VALUE[,VALUE]...]..."),
    ] = ()
    valid: Annotated[
        PathLike | Sequence[PathLike],
        Help("Text to score on. By default the first `data`'s validation.", "INPUT", repeats=True),
    ] = ()
    autoencoder: Annotated[
        PathLike | None, Help("Use this one instead of training any.", "MODEL")
    ] = None
    init: common.Init = None
    teacher: common.Teacher = None
    dry_run: Annotated[bool, Help("List the cells and their FLOPs, and train nothing.")] = False
    mesh: common.Mesh = None


@dataclasses.dataclass(frozen=True)
class Studying(CommonKeys):
    study: Annotated[
        PathLike,
        Help("A YAML file, or tiny-study, smollm2-study or scratchpad-study.", is_argument=True),
    ]
    out: Annotated[PathLike | None, Help("The study's folder. One that exists resumes.", "DIR")] = (
        None
    )
    _: dataclasses.KW_ONLY
    overrides: Annotated[
        Overrides, _overrides("Changes, such as deadline=2 or kv=exact,k4v2.")
    ] = ()
    shard: common.Shard = (0, 1)
    dry_run: Annotated[bool, Help("Check and list the cells, and run none.")] = False
    mesh: Annotated[str | None, Help("Each cell's devices, such as tensor=2.", "AXIS=SIZE")] = None


@dataclasses.dataclass(frozen=True)
class Learning(Settings):
    data: Annotated[PathLike, Help("A prepared folder with a validation split.", "DIR")]
    out: Annotated[PathLike, Help("The folder for the runs, which resume.", "DIR")]
    _: dataclasses.KW_ONLY
    overrides: Annotated[
        Overrides,
        _overrides("Changes to CALM's config, or autoencoder.KEY, token.KEY and eval.KEY."),
    ] = ()
    calm: Annotated[str, Help("CALM's config, which sets the FLOPs.", "CONFIG")] = "tiny-calm"
    autoencoder: Annotated[
        str | None, Help("Its autoencoder's. By default the preset that suits `calm`.", "CONFIG")
    ] = None
    token: Annotated[str, Help("The rival's: a token model or a block decoder.", "CONFIG")] = (
        "tiny-transformer"
    )
    seeds: Annotated[
        Sequence[int],
        Help("One run of both for each. By default 0.", "N,N", readers.whole_numbers, repeats=True),
    ] = (0,)
    points: Annotated[
        int, Bound(lambda n: 1 <= n <= 100, "from 1 to 100"), Help("The scores on a curve.", "N")
    ] = 5
    mesh: common.Mesh = None
