import errno
import fcntl
import os
import subprocess
import sys

import pytest

from calm_jax._store.locks import exclusive
from calm_jax._util.paths import Path
from calm_jax.errors import InputError

HOLDER = """
import sys
from calm_jax._store.locks import exclusive
from calm_jax._util.paths import Path
with exclusive(Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


def test_a_holder_blocks_others_until_it_is_killed(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        with pytest.raises(InputError, match="Another command"), exclusive(Path(tmp_path)):
            pass
        holder.kill()
    with exclusive(Path(tmp_path)):
        assert os.listdir(tmp_path) == [".lock"]
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_stops_nobody(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    (tmp_path / ".lock").write_text("left by a job that was killed on another node")
    with exclusive(Path(tmp_path)):
        pass
    assert not os.listdir(tmp_path)
