import os

import pytest
from support import TESTS, run_python


def test_every_kernel_compiles_for_sm_90():
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    compiled = run_python(TESTS / "scripts/compile_for_sm90.py", env=environment).split()
    stages = {f"{stage}_blocks" for stage in ("count", "select", "mask", "gradient")}
    assert set(compiled) == {"count_digit", *stages}
