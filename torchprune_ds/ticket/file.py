"""The ticket file, as ``docs/ticket-format.md`` describes it. Nothing here touches a model."""

import hashlib
import json
import math
import os
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import torch
from torch import Tensor

from ..files import PathLike, replacing
from ..model.weights import DISTRIBUTIONS, Recipe

FORMAT = "torchprune_ds.ticket"
VERSION = 1
SECTIONS = ("manifest", "masks", "values")
MAX_MANIFEST_BYTES = 1 << 24
PRECISIONS = ("float32", "float16", "bfloat16")

Bytes = bytes | memoryview


class TicketError(ValueError):
    """The file is not a sound ticket, or does not belong to this model."""


@dataclass
class MaskEntry:
    name: str
    shape: torch.Size
    kept: int
    # Packed bits, deflated if they are shorter than `packed_size`.
    data: Bytes = field(repr=False)

    @property
    def packed_size(self) -> int:
        return -(-self.shape.numel() // 8)

    @classmethod
    def from_bits(cls, name: str, shape: torch.Size, kept: int, bits: Tensor) -> "MaskEntry":
        packed = bits.numpy().tobytes()
        # Masks have runs but no repeated phrases, and looking for phrases is ten times slower.
        deflater = zlib.compressobj(strategy=zlib.Z_RLE)
        deflated = deflater.compress(packed) + deflater.flush()
        return cls(name, shape, kept, deflated if len(deflated) < len(packed) else packed)

    def bits(self) -> Tensor:
        """Call this only once the shape has been checked against a model."""
        packed = self.data
        if len(packed) != self.packed_size:
            packed = _inflate(packed, self.packed_size, f"the mask of {self.name}")
        array = np.frombuffer(packed, np.uint8)
        kept = np.count_nonzero(np.unpackbits(array, count=self.shape.numel(), bitorder="little"))
        if len(packed) != self.packed_size or kept != self.kept:
            raise TicketError(f"the mask of {self.name} is damaged")
        return torch.from_numpy(array if array.flags.writeable else array.copy())


@dataclass
class TensorEntry:
    """One tensor of the plain model. Exactly one of the last three fields is set."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    recipe: Recipe | None = None
    fingerprints: list[int] | None = None
    data: Bytes | None = field(default=None, repr=False)

    def value(self) -> Tensor:
        assert self.data is not None
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        bytes_of(tensor)[:] = self.data
        return tensor


@dataclass
class Ticket:
    masks: list[MaskEntry]
    tensors: list[TensorEntry]
    metadata: dict[str, Any]


def bytes_of(tensor: Tensor) -> memoryview:
    """The values of a CPU tensor in flat order: its own memory, if it is contiguous."""
    flat = tensor.detach().contiguous().view(-1)
    return flat.view(torch.uint8).numpy().data if flat.numel() else memoryview(bytearray())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def write_ticket(ticket: Ticket, path: PathLike) -> None:
    """Either the whole new file is at `path` afterwards, or whatever was there before."""
    manifest = {
        "masks": [[m.name, list(m.shape), m.kept, len(m.data)] for m in ticket.masks],
        "tensors": [
            [t.name, list(t.shape), dtype_name(t.dtype), t.recipe or t.fingerprints]
            for t in ticket.tensors
        ],
        "metadata": ticket.metadata,
    }
    text = json.dumps(manifest, separators=(",", ":"), allow_nan=False).encode()
    if len(text) > MAX_MANIFEST_BYTES:
        raise ValueError(f"names and metadata take {len(text)} bytes, over {MAX_MANIFEST_BYTES}")
    sections = [
        np.frombuffer(zlib.compress(text, 9), np.uint8),
        _join(ticket.masks),
        _join([tensor for tensor in ticket.tensors if tensor.data is not None]),
    ]
    header = {"format": FORMAT, "version": str(VERSION), "sha256": _checksum(sections)}
    with replacing(path) as temporary:
        safetensors.numpy.save_file(dict(zip(SECTIONS, sections, strict=True)), temporary, header)


def _join(entries: list[Any]) -> Any:
    """Move the entries' bytes into one array, so that they are never all held twice."""
    joined = rest = np.empty(sum(len(entry.data) for entry in entries), np.uint8)
    for entry in entries:
        part, rest = rest[: len(entry.data)], rest[len(entry.data) :]
        part[:] = np.frombuffer(entry.data, np.uint8)
        entry.data = part.data
    return joined


def read_ticket(path: PathLike) -> Ticket:
    """Open and check a ticket without a model. Its masks stay compressed."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no ticket file at {path}")
    try:
        with safetensors.safe_open(os.fspath(path), framework="numpy") as file:
            header = file.metadata() or {}
            _check_header(header, path)
            if any(file.get_slice(name).get_dtype() != "U8" for name in SECTIONS):
                raise TicketError(f"{path} is damaged: a section is not made of bytes")
            sections: list[Bytes] = [file.get_tensor(name).reshape(-1).data for name in SECTIONS]
    except safetensors.SafetensorError as error:
        raise TicketError(f"{path} is not a ticket, or is truncated or damaged: {error}") from error
    if _checksum(sections) != header.get("sha256"):
        raise TicketError(f"{path} is damaged: its checksum does not match")
    try:
        manifest = json.loads(_inflate(sections[0], MAX_MANIFEST_BYTES, "the manifest"))
        return _parse(manifest, *sections[1:])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise TicketError(f"{path} has a malformed manifest: {error}") from error


def _check_header(header: dict[str, str], path: PathLike) -> None:
    if header.get("format") != FORMAT:
        raise TicketError(f"{path} is a safetensors file but not a ticket")
    if header.get("version") != str(VERSION):
        raise TicketError(
            f"{path} has format version {header.get('version')!r}, and this release reads "
            f"version {VERSION}; upgrade torchprune_ds"
        )


def _checksum(sections: list[Any]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(s).digest() for s in sections)).hexdigest()


def _inflate(data: Bytes, limit: int, label: str) -> bytes:
    inflater = zlib.decompressobj()
    try:
        result = inflater.decompress(data, limit + 1)
    except zlib.error as error:
        raise TicketError(f"{label} is damaged: {error}") from error
    if len(result) > limit or not inflater.eof:
        raise TicketError(f"{label} is damaged, or longer than {limit} bytes")
    return result


class _Cursor:
    def __init__(self, data: Bytes) -> None:
        self.rest = memoryview(data)

    def take(self, size: int) -> memoryview:
        _require(_is_count(size) and size <= len(self.rest), "a declared size exceeds the file")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken


def _parse(manifest: Any, mask_bytes: Bytes, value_bytes: Bytes) -> Ticket:
    masks, values = _Cursor(mask_bytes), _Cursor(value_bytes)
    ticket = Ticket([], [], manifest["metadata"])
    _require(isinstance(ticket.metadata, dict), "the metadata is not an object")
    for name, shape, kept, size in manifest["masks"]:
        mask = MaskEntry(name, _shape(shape), kept, masks.take(size))
        _require(_is_count(kept) and kept <= mask.shape.numel(), "a kept count is out of range")
        ticket.masks.append(mask)
    for name, shape, dtype, source in manifest["tensors"]:
        entry = TensorEntry(name, _shape(shape), vars(torch).get(dtype))  # type: ignore[arg-type]
        _require(isinstance(entry.dtype, torch.dtype), f"unknown dtype {dtype!r}")
        if source is None:
            entry.data = values.take(entry.shape.numel() * entry.dtype.itemsize)
        elif isinstance(source, list):
            _require(len(source) == len(PRECISIONS), "a fingerprint has the wrong length")
            entry.fingerprints = source
        else:
            _require(dtype in PRECISIONS, "a seeded tensor has an unknown precision")
            entry.recipe = _recipe(source)
        ticket.tensors.append(entry)
    for names in ([m.name for m in ticket.masks], [t.name for t in ticket.tensors]):
        _require(all(isinstance(name, str) for name in names), "a name is not a string")
        _require(len(set(names)) == len(names), "a name occurs twice")
    _require(not masks.rest and not values.rest, "the file holds undeclared bytes")
    return ticket


def _shape(sizes: Any) -> torch.Size:
    _require(isinstance(sizes, list) and len(sizes) <= 64, "a shape is malformed")
    _require(all(map(_is_count, sizes)), "a shape is malformed")
    _require(math.prod(size or 1 for size in sizes) < 2**62, "a shape is too large")
    return torch.Size(sizes)


def _recipe(source: Any) -> Recipe:
    _require(isinstance(source, dict), "a tensor's source is malformed")
    _require(source.keys() == Recipe.__annotations__.keys(), "a recipe has the wrong fields")
    _require(source["distribution"] in DISTRIBUTIONS, "a recipe's distribution is unknown")
    _require(_is_count(source["seed"]) and _is_count(source["stream"]), "a seed is out of range")
    _require(isinstance(source["scale"], float) and 0 < source["scale"] < 1e30, "a scale is wrong")
    return source


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**64


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
