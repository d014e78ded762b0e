"""A hook for MkDocs that fills the command reference with each command's own `--help`."""

from collections.abc import Iterator

import typer

from calm_jax.cli import app

MARK = "<!-- commands -->"


def on_page_markdown(markdown: str, **_: object) -> str:
    if MARK not in markdown:
        return markdown
    root = typer.Context(typer.main.get_command(app), info_name="calm", terminal_width=96)
    return markdown.replace(MARK, "\n\n".join(_sections(root, "##")))


def _sections(parent: typer.Context, heading: str) -> Iterator[str]:
    for name, command in getattr(parent.command, "commands", {}).items():
        context = typer.Context(command, info_name=name, parent=parent)
        yield f"{heading} {context.command_path}\n\n```text\n{command.get_help(context)}\n```"
        yield from _sections(context, heading + "#")
