"""Compiles every Triton kernel for an H100, which needs no GPU."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from torchprune_ds.kernels import gpu

TYPES = {"size": "i64", "keep": "*i64", "histograms": "*i64", "tied_so_far": "*i64"}
TYPES |= {"above": "*i32", "tied": "*i32", "length": "i64"}
TYPES |= dict.fromkeys(["selection", "bits", "signs"], "*u8")
CASES = [
    *((gpu.count_digit, {}, {"DIGIT": digit, "SIGNED": digit == 1}) for digit in range(4)),
    (gpu.count_blocks, {}, {"SIGNED": False}),
    *((gpu.select_blocks, {}, {"SIGNED": signed}) for signed in (False, True)),
    *((gpu.mask_blocks, {"values": kind, "out": kind}, {}) for kind in ("*i32", "*i16")),
    (gpu.gradient_blocks, {"grad": "*bf16", "weight": "*bf16"}, {}),
]

for kernel, types, constants in CASES:
    constants = constants | {"BLOCK": gpu.BLOCK}
    known = TYPES | types | dict.fromkeys(constants, "constexpr")
    source = ASTSource(
        kernel, {name: known.get(name, "*fp32") for name in kernel.arg_names}, constants
    )
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    assert compiled.asm["cubin"] and "sm_90" in compiled.asm["ptx"]
    print(kernel.__name__)
