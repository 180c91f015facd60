"""A program as XLA compiled it for a GPU -> its kernels, and the least time that they can take."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

# Assumed for an H100 SXM: operations a second by the operands' type, and bytes a second. bfloat16
# and the memory are set a little below the data sheet, which large kernels do not reach either.
PEAK_FLOPS = {"bf16": 798e12, "f32": 67e12}
BANDWIDTH = 3.0e12
LAUNCH_SECONDS = 2e-6  # assumed, for each kernel

NO_KERNEL = {"parameter", "constant", "bitcast", "get-tuple-element", "tuple"}
COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\((.*?)\)(,.*)?$", re.MULTILINE)
ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        bits = re.sub(r"\D", "", self.dtype) or "8"
        return math.prod(self.shape) * int(bits) // 8


@dataclasses.dataclass(frozen=True)
class Instruction:
    opcode: str
    results: list[Array]
    operands: list[Array]
    attributes: str

    def attribute(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


class Kernel(NamedTuple):
    bytes: int  # read and written
    arithmetic_seconds: float

    @property
    def seconds(self) -> float:
        return max(self.bytes / BANDWIDTH, self.arithmetic_seconds) + LAUNCH_SECONDS


Program = dict[str, list[Instruction]]  # computations by name; the entry's is ""


def kernels(hlo: str) -> list[Kernel]:
    """Each launch, a loop's as often as it runs. A loop of unknown length counts once."""
    program = {
        "" if entry else name: _instructions(body) for entry, name, body in COMPUTATION.findall(hlo)
    }
    return list(_launches(program, ""))


def _instructions(body: str) -> list[Instruction]:
    results: dict[str, list[Array]] = {}
    found = []
    for name, types, opcode, operands, attributes in INSTRUCTION.findall(body):
        results[name] = [
            Array(dtype, tuple(map(int, re.findall(r"\d+", sizes))))
            for dtype, sizes in ARRAY.findall(types)
        ]
        read = [array for other in re.findall(r"%([\w.-]+)", operands) for array in results[other]]
        found.append(Instruction(opcode, results[name], read, attributes))
    return found


def _launches(program: Program, computation: str) -> Iterator[Kernel]:
    for op in program[computation]:
        callee = op.attribute(r"\b(?:body|calls|to_apply)=%([\w.-]+)")
        if op.opcode in ("while", "call"):
            trips = int(op.attribute(r'known_trip_count":\{"n":"(\d+)') or 1)
            yield from trips * list(_launches(program, callee))
        elif op.opcode not in NO_KERNEL:
            parts = program[callee] if op.opcode == "fusion" else [op]
            # A library call's further results are its workspace.
            written = op.results[:1] if op.opcode == "custom-call" else op.results
            traffic = sum(array.bytes for array in (*op.operands, *written))
            traffic -= sum(map(_unread_bytes, parts))
            yield Kernel(max(traffic, 0), sum(map(_arithmetic_seconds, parts)))


def _unread_bytes(op: Instruction) -> int:
    """A gather reads only the rows that it returns."""
    return max(op.operands[0].bytes - op.results[0].bytes, 0) if op.opcode == "gather" else 0


def _arithmetic_seconds(op: Instruction) -> float:
    """Of a product or a convolution, whether XLA's own or a call of cuBLAS or cuDNN."""
    target = op.attribute(r'custom_call_target="([^"]*)')
    if op.opcode == "dot" or "cublas" in target:
        axes = op.attribute(r'lhs_contracting_dim\w*"?[=:][{\[]([^}\]]*)')
        depth = math.prod(op.operands[0].shape[int(axis)] for axis in re.findall(r"\d+", axes))
        products = depth * math.prod(op.results[0].shape)
    elif op.opcode == "convolution" or "cudnn$conv" in target:
        kernel, output = op.operands[1], op.results[0]
        if "BackwardInput" in target:
            output = op.operands[0]
        elif "BackwardFilter" in target:
            kernel, output = output, kernel
        outputs = kernel.shape[op.attribute(r"dim_labels=\w+_(\w+)->").index("o")]
        products = math.prod(output.shape) * math.prod(kernel.shape) // outputs
    else:
        return 0.0
    return 2 * products / PEAK_FLOPS.get(op.operands[0].dtype, PEAK_FLOPS["f32"])
