import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from metagrad._store import files

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")


def test_a_full_disk_leaves_no_torn_line(tmp_path):
    import resource

    files.append(path := tmp_path / "history.jsonl", b"whole\n" * 2**20)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (6 * 2**20 + 3, usual[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            files.append(path, b"torn line\n")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert path.read_bytes() == b"whole\n" * 2**20


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EIO])
def test_only_a_file_system_that_cannot_flush_is_excused(tmp_path, monkeypatch, code):
    def fsync(descriptor):
        raise OSError(code, "no")

    monkeypatch.setattr(os, "fsync", fsync)
    try:
        files.replace(tmp_path / "a", "text")
    except OSError:
        assert code == errno.EIO
    assert (tmp_path / "a").exists() == (code == errno.EINVAL)


FORKING = """
import os, pathlib, runpy, sys
locked, folder = runpy.run_path(sys.argv[1])["locked"], pathlib.Path(sys.argv[2])
(born, says_so), (waits, lets_go) = os.pipe(), os.pipe()
with locked(folder):
    if not os.fork():
        os.close(lets_go), os.write(says_so, b"."), os.read(waits, 1), os._exit(0)
    os.read(born, 1)
with locked(folder):
    print("free")
"""


def test_a_forked_worker_does_not_keep_the_lock(tmp_path):
    command = [sys.executable, "-c", FORKING, Path(files.__file__), tmp_path]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "free\n"
