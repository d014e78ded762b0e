"""Options that several commands share."""

from typing import Annotated

from typer import Argument, Option

Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
Model = Annotated[
    str,
    Argument(
        help="A run, a checkpoint in the original's format, or a Hugging Face folder or name."
    ),
]
Distributed = Annotated[
    bool, Option("--distributed", help="Find the other hosts of a TPU pod or a Slurm job.")
]
Coordinator = Annotated[
    str | None,
    Option(metavar="HOST:PORT", envvar="CALM_COORDINATOR", help="Or name process 0's address."),
]
Processes = Annotated[
    int | None, Option(min=1, metavar="N", envvar="CALM_PROCESSES", help="How many there are.")
]
ProcessId = Annotated[
    int | None, Option(min=0, metavar="I", envvar="CALM_PROCESS_ID", help="Which this one is.")
]
