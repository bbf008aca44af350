import os
import socket
import sys

import pytest
from support import TESTS, run_python


def run_on_two_ranks(script, folder):
    if sys.platform != "linux":
        pytest.skip("names Linux's loopback interface")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(TESTS)}
    output = run_python(*torchrun, TESTS / "scripts" / script, folder, env=environment)
    return output.count("ok")


def test_ddp_and_fsdp_match_one_process(tmp_path):
    assert run_on_two_ranks("distributed.py", tmp_path) == 2


def test_compress_under_ddp_and_fsdp_matches_one_process(tmp_path):
    assert run_on_two_ranks("distributed_compress.py", tmp_path) == 2


def test_our_trainer_resumes_under_ddp(tmp_path):
    pytest.importorskip("transformers")
    assert run_on_two_ranks("distributed_trainer.py", tmp_path) == 2


def test_sums_over_offloaded_shards_come_back_to_the_cpu():
    assert run_python(TESTS / "scripts/offloaded_shards.py") == "cpu\n"
