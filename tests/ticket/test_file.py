"""The format, read and written here by the documentation alone."""

import hashlib
import json
import pickle
import tracemalloc
import zlib

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TESTS, Remembering, assert_equal, small_cnn, unchanged

import torchprune_ds as tds

FIXTURES = TESTS / "fixtures"
SEEDED = FIXTURES / "v1-seeded.safetensors"
SECTIONS = ("manifest", "masks", "values")


def read(path):
    arrays = safetensors.numpy.load_file(path)
    manifest, masks, values = (arrays[name].tobytes() for name in SECTIONS)
    return json.loads(zlib.decompress(manifest)), masks, values


def write(path, manifest, masks, values, version="1"):
    sections = [zlib.compress(json.dumps(manifest).encode()), masks, values]
    checksum = hashlib.sha256(b"".join(hashlib.sha256(s).digest() for s in sections)).hexdigest()
    arrays = {name: np.frombuffer(s, np.uint8) for name, s in zip(SECTIONS, sections, strict=True)}
    header = {"format": "torchprune_ds.ticket", "version": version, "sha256": checksum}
    path.write_bytes(safetensors.numpy.save(arrays, header))
    return path


def expected_state():
    return safetensors.torch.load_file(FIXTURES / "v1-expected.safetensors")


def fixture_model():
    return small_cnn().extend([torch.nn.Linear(3, 200), torch.nn.Linear(200, 5)])


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_seeded_ticket_opens(version):
    path = FIXTURES / f"v{version}-seeded.safetensors"
    assert_equal(dict(tds.load_ticket(fixture_model(), path).state_dict()), expected_state())
    assert tds.read_ticket(path).metadata == {"purpose": "fixture"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_version_1_ticket_for_a_base_model_opens(dtype):
    base = fixture_model()
    base.load_state_dict(safetensors.torch.load_file(FIXTURES / "v1-base.safetensors"))
    tds.load_ticket(base.to(dtype), FIXTURES / "v1-adapted.safetensors")
    expected = {k: v.to(dtype) if v.is_floating_point() else v for k, v in expected_state().items()}
    assert_equal(dict(tds.baked_state_dict(base)), expected)


def test_a_version_2_ticket_builds_its_model_from_a_moved_base():
    pytest.importorskip("transformers")
    model = tds.from_ticket(FIXTURES / "v2-bert.safetensors", base=FIXTURES / "v2-bert-base")
    expected = safetensors.torch.load_file(FIXTURES / "v2-bert-expected.safetensors")
    assert_equal(dict(model.state_dict()), expected)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_extra_state_is_restored(version):
    model = tds.load_ticket(Remembering(None), FIXTURES / f"v{version}-extra-state.safetensors")
    assert_equal(model.memory, torch.arange(3))


def test_a_stored_state_dict_of_a_loaded_ticket_opens_by_the_changelogs_step():
    model = tds.load_ticket(fixture_model(), SEEDED)
    tds.apply_masks(model, tds.masks(model))
    model.load_state_dict(safetensors.torch.load_file(FIXTURES / "v1-loaded-state.safetensors"))
    assert_equal(dict(tds.baked_state_dict(model)), expected_state())


def test_partial_tensors_decode_as_documented():
    manifest, _, values = read(FIXTURES / "v2-bert.safetensors")
    expected = safetensors.numpy.load_file(FIXTURES / "v2-bert-expected.safetensors")
    stored = [
        (name, source) for name, _, _, source in manifest["tensors"] if source in (None, "kept")
    ]
    parts = [
        expected[name][expected[name] != 0] if kept else expected[name] for name, kept in stored
    ]
    assert {source for _, source in stored} == {None, "kept"}
    assert values == b"".join(part.tobytes() for part in parts)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("amount", [None, 0.5, "edge_popup"])
def test_a_stored_checkpoint_opens(version, amount):
    layer = torch.nn.Linear(6, 4)
    model = (
        tds.edge_popup(layer) if amount == "edge_popup" else tds.double_score(layer, amount=amount)
    )
    state = safetensors.torch.load_file(FIXTURES / f"v{version}-checkpoint-{amount}.safetensors")
    expected = state.pop("expected")
    model.load_state_dict(state)
    assert_equal(model.weight, expected)


def test_the_masks_decode_as_documented():
    manifest, data, _ = read(SEEDED)
    deflated = 0
    for name, shape, kept, size in manifest["masks"]:
        count, packed, data = int(np.prod(shape)), data[:size], data[size:]
        if size != (count + 7) // 8:
            packed, deflated = zlib.decompress(packed), deflated + 1
        mask = np.unpackbits(np.frombuffer(packed, np.uint8), count=count, bitorder="little")
        assert mask.sum() == kept
        assert np.array_equal(mask.reshape(shape), expected_state()[name] != 0)
    assert deflated and not data


def assert_refused(path, message):
    model = fixture_model()
    with unchanged(model), pytest.raises(tds.TicketError, match=message):
        tds.load_ticket(model, path)


def test_foreign_and_newer_files(tmp_path):
    path = tmp_path / "file"
    for content in (b"", b"hello", pickle.dumps({"a": 1})):
        path.write_bytes(content)
        assert_refused(path, "not a ticket")
    assert_refused(FIXTURES / "v1-base.safetensors", "not a ticket")
    assert_refused(write(path, *read(SEEDED), version="4"), "upgrade")
    with pytest.raises(FileNotFoundError, match="no ticket"):
        tds.read_ticket(tmp_path)


def test_every_truncation_and_every_flipped_bit_is_noticed(tmp_path):
    content, path = SEEDED.read_bytes(), tmp_path / "file"
    for position, byte in enumerate(content):
        flipped = content[:position] + bytes([byte ^ 1 << position % 8]) + content[position + 1 :]
        for damaged in (content[:position], flipped):
            path.write_bytes(damaged)
            with pytest.raises(tds.TicketError):
                tds.read_ticket(path)


def test_declared_sizes_are_checked_before_anything_is_inflated(tmp_path):
    manifest, _, values = read(SEEDED)
    bomb = zlib.compress(bytes(50_000_000))
    for shape, message in (([400_000_000], "another architecture"), ([4], "longer than 1 bytes")):
        manifest["masks"] = [["0.bias", shape, 0, len(bomb)]]
        path = write(tmp_path / "file", manifest, bomb, values)
        tracemalloc.start()
        assert_refused(path, message)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 5_000_000
    manifest["metadata"] = {"padding": " " * 2**24}
    assert_refused(write(tmp_path / "file", manifest, bomb, values), "longer than")


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=3)
    | st.sampled_from([0, 1, 4, "float16", "int64", "qint8", "kept", "0.bias", "1.running_mean"]),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.data(), st.sampled_from(["v1-seeded", "v1-adapted", "v2-seeded"]))
def test_a_fuzzed_manifest_loads_or_is_refused_cleanly(tmp_path, data, name):
    manifest, masks, values = read(FIXTURES / f"{name}.safetensors")
    parent, node = None, manifest
    for _ in range(data.draw(st.integers(1, 4))):
        if isinstance(node, list | dict) and node:
            key = data.draw(
                st.sampled_from(list(node) if isinstance(node, dict) else range(len(node)))
            )
            parent, node = node, node[key]
    parent[key] = data.draw(JSON)
    model = fixture_model()
    model.load_state_dict(safetensors.torch.load_file(FIXTURES / "v1-base.safetensors"))
    path = write(tmp_path / "file", manifest, masks, values, version=name[1])
    try:
        with unchanged(model), pytest.raises(tds.TicketError):
            tds.load_ticket(model, path)
    except pytest.fail.Exception:
        assert len(tds.masks(model)) == len(manifest["masks"])
