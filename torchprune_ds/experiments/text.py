"""From a file of plain text or JSON Lines to windows of tokens."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..files import PathLike

# No more of a file is read. It holds about 16 million tokens.
MOST_CHARACTERS = 2**26
# Few tokens are longer, on average, so no more text than this need be tokenized for each.
CHARACTERS_PER_TOKEN = 16
JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
TEXT_FIELDS = "text", "content", "messages"
# What lies between records, also in an array or in files that were joined.
BETWEEN_RECORDS = re.compile(r"[\s,\[\]\ufeff]*")

# A text, or a chat's messages.
Document = str | list[dict[str, str]]


def read_documents(path: PathLike, field: str | None = None) -> Iterator[Document]:
    """The whole of a plain file, or the text of each JSON record."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MOST_CHARACTERS)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; unpack it, or save it as UTF-8") from error
    if "\0" in text:
        raise ValueError(f"{path} holds zero bytes, as UTF-16 does; save it as UTF-8")
    if field or Path(path).suffix.lower() in JSON_SUFFIXES or re.match(r'\s*\{\s*"', text):
        return (_document(record, field, path) for record in _records(text, path))
    return iter([text])


def _records(text: str, path: PathLike) -> Iterator[Any]:
    decoder, end = json.JSONDecoder(strict=False), 0
    while (gap := BETWEEN_RECORDS.match(text, end)) and gap.end() < len(text):
        try:
            record, end = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            if len(text) == MOST_CHARACTERS and "\n" not in text[error.pos :]:
                return
            raise ValueError(f"line {error.lineno} of {path} is not JSON: {error.msg}") from error
        yield record


def _document(record: Any, field: str | None, path: PathLike) -> Document:
    value = record
    if isinstance(record, dict):
        strings = [key for key, item in record.items() if isinstance(item, str)]
        usual = [key for key in TEXT_FIELDS if key in record]
        keys = [field] if field else usual[:1] or strings
        if len(keys) != 1 or keys[0] not in record:
            raise ValueError(
                f"a record of {path} has the fields {list(record)}; name its text with --field"
            )
        value = record[keys[0]]
    is_chat = isinstance(value, list) and all(
        isinstance(message, dict) and isinstance(message.get("content"), str) for message in value
    )
    if not (is_chat or isinstance(value, str | None)):
        raise ValueError(f"a record of {path} holds {value!r:.40}, not text or chat messages")
    return value or ""


def token_windows(
    documents: Iterable[Document], tokenizer: Any, length: int, most_tokens: int
) -> Tensor:
    """Consecutive rows of `length` tokens. Each begins as the tokenizer begins a text."""
    first = tokenizer("a").input_ids[0]
    opening = [first] if first == tokenizer.bos_token_id else []
    separator = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    tokens: list[int] = []
    for document in filter(None, documents):
        text = _as_text(document, tokenizer)[: CHARACTERS_PER_TOKEN * most_tokens]
        # An escape in JSON may be half of a character, which no tokenizer takes.
        text = text.encode(errors="replace").decode()
        tokens += tokenizer(text, add_special_tokens=False, verbose=False).input_ids + separator
        if len(tokens) >= most_tokens:
            break
    step = length - len(opening)
    count = min(len(tokens) // step, most_tokens // length)
    rows = [opening + tokens[row * step : (row + 1) * step] for row in range(count)]
    return torch.tensor(rows, dtype=torch.int64).view(count, length)


def _as_text(document: Document, tokenizer: Any) -> str:
    if isinstance(document, str):
        return document
    if tokenizer.chat_template:
        return tokenizer.apply_chat_template(document, tokenize=False)
    return "\n\n".join(message["content"] for message in document)
