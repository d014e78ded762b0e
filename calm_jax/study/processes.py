"""Runs a study's job in a fresh interpreter, which never imports the caller's own script."""

import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Protocol, TypeVar, TypeVarTuple

from calm_jax._util.allocator import reuse_freed_memory
from calm_jax.errors import InputError

Arguments = TypeVarTuple("Arguments")
_Value = TypeVar("_Value")


class Launch(Protocol):
    def __call__(
        self, job: Callable[[*Arguments], _Value], /, *arguments: *Arguments
    ) -> _Value: ...


class ProcessDied(Exception):
    pass


def in_new_process(function: Callable[[*Arguments], _Value], *arguments: *Arguments) -> _Value:
    """Returns or raises what `function` does. The process ends when this one does."""
    paths = {"PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in sys.path)}
    command = [sys.executable, "-c", f"import {__name__} as processes; processes._serve()"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=os.environ | paths, stdin=pipe, stdout=pipe) as process:
        assert process.stdin
        assert process.stdout
        pickle.dump((function, arguments), process.stdin)
        process.stdin.flush()
        reply = process.stdout.read()
    if not reply:
        raise ProcessDied
    result, error = pickle.loads(reply)
    if error:
        raise error
    return result


def _serve() -> None:
    def follow_parent() -> None:
        os.read(0, 1)  # returns when the parent has gone
        os._exit(1)

    reuse_freed_memory()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a user's function prints stays out of the reply
    function, arguments = pickle.load(sys.stdin.buffer)
    threading.Thread(target=follow_parent, daemon=True).start()
    reply: tuple[object, Exception | None]
    try:
        reply = function(*arguments), None
    except InputError as error:
        reply = None, error
    except Exception as error:
        traceback.print_exc()
        reply = None, RuntimeError(f"{type(error).__name__}: {error}")
    with replies:
        pickle.dump(reply, replies)
