import subprocess
import sys

import pytest
from support import run_python

from torchprune_ds.files import replacing, write_atomically

HALF_A_WRITE = """
import sys
from torchprune_ds.files import replacing
with replacing(sys.argv[1]) as temporary:
    temporary.write_text("half")
    temporary.with_name(".safetensors-own-temporary").write_text("half")
    print(flush=True)
    input()
"""
FULL_DISK = """
import resource, sys, torch, torchprune_ds as tds
model = tds.apply_masks(torch.nn.Linear(99, 99), {"bias": torch.ones(99)}, train_weights=True)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    tds.save_ticket(model, sys.argv[1])
except OSError as error:
    print(error)
"""


def test_the_next_save_clears_a_killed_one_and_spares_a_running_one(tmp_path):
    command = [sys.executable, "-c", HALF_A_WRITE, tmp_path / "first"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        write_atomically(tmp_path / "second", "whole")
        assert len(list(tmp_path.iterdir())) == 2
        writer.kill()
    write_atomically(tmp_path / "second", "whole")
    assert list(tmp_path.iterdir()) == [tmp_path / "second"]


def test_two_writers_of_one_file_leave_one_whole_version(tmp_path):
    with replacing(tmp_path / "file") as temporary:
        temporary.write_text("slow")
        write_atomically(tmp_path / "file", "quick")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["slow"]


def test_a_full_disk_is_an_os_error(tmp_path):
    pytest.importorskip("resource")
    path = tmp_path / "ticket"
    path.write_text("old")
    assert f"cannot write {path}" in run_python("-c", FULL_DISK, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
