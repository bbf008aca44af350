"""The ticket file, as ``docs/ticket-format.md`` describes it. Nothing here touches a model."""

import dataclasses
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
import safetensors.torch
import torch
from torch import Tensor

from .. import trees
from ..files import PathLike, replacing
from ..model.fingerprints import PRECISIONS, Fingerprint, bytes_of
from ..model.weights import DISTRIBUTIONS, Recipe

FORMAT = "torchprune_ds.ticket"
# The latest. A ticket that needs nothing from it is written as version 2, for older readers.
VERSION = 3
# The ticket's name inside a folder or a Hub repository.
FILE_NAME = "ticket.safetensors"
SECTIONS = ("manifest", "masks", "values")
MAX_MANIFEST_BYTES = 1 << 24
LIBRARIES = ("transformers", "timm")
# The source of a tensor that is stored only where its mask keeps it.
KEPT = "kept"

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
        # Looking for repeated phrases is ten times slower, and only blocks have any: whole rows.
        row = shape[1:].numel() // 8
        repeats = len(shape) > 1 and row > 0 and packed[:row] == packed[row : 2 * row]
        deflater = zlib.compressobj(strategy=zlib.Z_DEFAULT_STRATEGY if repeats else zlib.Z_RLE)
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
    """One tensor of the plain model. It has exactly one of `recipe`, `fingerprint` and `data`."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    recipe: Recipe | None = None
    fingerprint: Fingerprint | None = None
    data: Bytes | None = field(default=None, repr=False)
    # Whether `data` holds only the entries that the mask of this name keeps.
    is_partial: bool = False

    @property
    def source(self) -> Recipe | list[int] | str | None:
        if self.fingerprint is not None:
            return self.fingerprint["checksums"]
        return KEPT if self.is_partial else self.recipe

    def value(self) -> Tensor:
        """The stored values. Those of a partial entry are flat."""
        assert self.data is not None
        shape = (len(self.data) // self.dtype.itemsize,) if self.is_partial else self.shape
        tensor = torch.empty(shape, dtype=self.dtype, device="cpu")
        bytes_of(tensor)[:] = self.data
        return tensor


@dataclass
class ExtraEntry:
    """What one module's ``get_extra_state`` returned."""

    name: str
    data: Bytes = field(repr=False)

    @classmethod
    def of(cls, name: str, value: Any) -> "ExtraEntry":
        return cls(name, safetensors.torch.save(trees.to_tensors(value, name)))

    def value(self) -> Any:
        try:
            return trees.from_tensors(safetensors.torch.load(bytes(self.data)))
        except (safetensors.SafetensorError, ValueError) as error:
            raise TicketError(f"{self.name} is damaged: {error}") from error


@dataclass(frozen=True)
class Base:
    """The model that a ticket was made from."""

    library: str
    # A class of transformers, or a model name of timm.
    architecture: str
    # A Hub name or a folder, if the ticket needs weights from one.
    name: str | None
    revision: str | None
    # The configuration or the arguments, as JSON.
    settings: str = field(repr=False)

    def __str__(self) -> str:
        place = "@".join(filter(None, [self.name, self.revision]))
        return f"{self.library} {self.architecture}" + (f" from {place}" if place else "")


@dataclass
class Ticket:
    masks: list[MaskEntry]
    tensors: list[TensorEntry]
    metadata: dict[str, Any]
    base: Base | None = None
    extras: list[ExtraEntry] = field(default_factory=list)
    # For a shrunk model: by "path.attribute", the numbers that differ from its architecture's.
    sizes: dict[str, int] | None = None

    @property
    def needs_base(self) -> bool:
        return any(entry.fingerprint for entry in self.tensors)


def is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == "_extra_state"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def write_ticket(ticket: Ticket, path: PathLike) -> None:
    """Either the whole new file is at `path` afterwards, or whatever was there before."""
    manifest = {
        "masks": [[m.name, list(m.shape), m.kept, len(m.data)] for m in ticket.masks],
        "tensors": [[t.name, list(t.shape), dtype_name(t.dtype), t.source] for t in ticket.tensors],
        "extras": [[extra.name, len(extra.data)] for extra in ticket.extras],
        "base": ticket.base and dataclasses.asdict(ticket.base),
        "metadata": ticket.metadata,
    } | ({} if ticket.sizes is None else {"sizes": ticket.sizes})
    text = json.dumps(manifest, separators=(",", ":"), allow_nan=False).encode()
    if len(text) > MAX_MANIFEST_BYTES:
        raise ValueError(f"names and metadata take {len(text)} bytes, over {MAX_MANIFEST_BYTES}")
    sections = [
        np.frombuffer(zlib.compress(text, 9), np.uint8),
        _join(ticket.masks),
        _join([tensor for tensor in ticket.tensors if tensor.data is not None] + ticket.extras),
    ]
    version = 2 if ticket.sizes is None else VERSION
    header = {"format": FORMAT, "version": str(version), "sha256": _checksum(sections)}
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


def file_of(path: PathLike) -> Path:
    return Path(path, FILE_NAME) if Path(path).is_dir() else Path(path)


def read_ticket(path: PathLike) -> Ticket:
    """Open and check a ticket, or the one in a folder, without a model. Masks stay compressed."""
    path = file_of(path)
    if not path.is_file():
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
        if header["version"] == "1":
            return _from_version_1(manifest, *sections[1:])
        return _parse(manifest, *sections[1:])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise TicketError(f"{path} has a malformed manifest: {error}") from error


def _check_header(header: dict[str, str], path: PathLike) -> None:
    if header.get("format") != FORMAT:
        raise TicketError(f"{path} is a safetensors file but not a ticket")
    if header.get("version") not in [str(version) for version in range(1, VERSION + 1)]:
        raise TicketError(
            f"{path} has format version {header.get('version')!r}, and this release reads "
            f"up to version {VERSION}; upgrade torchprune_ds"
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
    masked = {mask.name: mask for mask in ticket.masks}
    for name, shape, dtype, source in manifest["tensors"]:
        entry = TensorEntry(name, _shape(shape), vars(torch).get(dtype))  # type: ignore[arg-type]
        _require(isinstance(entry.dtype, torch.dtype), f"unknown dtype {dtype!r}")
        if source is None:
            entry.data = values.take(entry.shape.numel() * entry.dtype.itemsize)
        elif source == KEPT:
            _require(masked[name].shape == entry.shape, "a tensor's shape is not its mask's")
            entry.data = values.take(masked[name].kept * entry.dtype.itemsize)
            entry.is_partial = True
        elif isinstance(source, list):
            _require(len(source) == len(PRECISIONS), "a fingerprint has the wrong length")
            entry.fingerprint = Fingerprint(dtype=entry.dtype, checksums=source)
        else:
            _require(dtype in PRECISIONS, "a seeded tensor has an unknown precision")
            entry.recipe = _recipe(source)
        ticket.tensors.append(entry)
    ticket.extras = [ExtraEntry(name, values.take(size)) for name, size in manifest["extras"]]
    ticket.base = None if manifest["base"] is None else _base(manifest["base"])
    if (sizes := manifest.get("sizes")) is not None:
        _require(isinstance(sizes, dict) and all(map(_is_count, sizes.values())), "a size is wrong")
        _require(all(t.data is not None for t in ticket.tensors), "a shrunk model lacks a tensor")
        ticket.sizes = sizes
    for entries in (ticket.masks, ticket.tensors, ticket.extras):
        names = [entry.name for entry in entries]
        _require(all(isinstance(name, str) for name in names), "a name is not a string")
        _require(len(set(names)) == len(names), "a name occurs twice")
    _require(not masks.rest and not values.rest, "the file holds undeclared bytes")
    return ticket


def _from_version_1(manifest: Any, mask_bytes: Bytes, value_bytes: Bytes) -> Ticket:
    """It names no base, and lists extra state among its tensors."""
    ticket = _parse(manifest | {"extras": [], "base": None}, mask_bytes, value_bytes)
    for entry in [t for t in ticket.tensors if is_extra_state(t.name) and t.data is not None]:
        ticket.tensors.remove(entry)
        ticket.extras.append(ExtraEntry.of(entry.name, entry.value()))
    return ticket


def _base(fields: Any) -> Base:
    base = Base(**fields)
    _require(base.library in LIBRARIES, "the base's library is unknown")
    texts = base.architecture, base.name or "", base.revision or "", base.settings
    _require(all(isinstance(text, str) for text in texts), "the base is malformed")
    _require(isinstance(json.loads(base.settings), dict), "the base's settings are malformed")
    return base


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
