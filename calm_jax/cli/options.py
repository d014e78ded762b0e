"""Options that several commands share."""

import enum
from typing import Annotated

from typer import Argument, Option


class Precision(enum.StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


MAX_SEED = 2**31 - 1

Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
Seed = Annotated[int, Option(min=0, max=MAX_SEED, metavar="N", help="Seeds every random draw.")]
Model = Annotated[str, Argument(help="A run folder, or a checkpoint in the original's format.")]
Config = Annotated[str, Argument(help="A YAML file, or a preset such as tiny-calm or calm-m.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Changes to the config.")
]
Dtype = Annotated[
    Precision | None, Option(help="By default float32 on a CPU and bfloat16 on an accelerator.")
]
Mesh = Annotated[
    str | None,
    Option(metavar="AXIS=SIZE", help="Such as fsdp=4,tensor=2. `data` takes the other devices."),
]
TextField = Annotated[
    str | None, Option(help="The field or column with the text. By default text or content.")
]
Encoding = Annotated[str, Option(help="The encoding of the text files.")]
SkipBroken = Annotated[
    bool, Option("--skip-broken", help="Skip and count the records that cannot be read.")
]
