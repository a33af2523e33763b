"""Turns a file's record into what is sent for it: a whole request, or one instance of KServe's v1 protocol."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from slicewise.batch.records import Record
from slicewise_common import request_routes
from slicewise_common.files import ReadError
from slicewise_common.table import plain

_ID_FIELDS = ("custom id", "id")
# A model's only input is also found under these names.
_USUAL_NAMES = ("text", "sentence", "prompt", "input")
_DIGEST_CHARACTERS = 12


class ModelInput(NamedTuple):
    name: str
    is_numeric: bool


class BatchRow(NamedTuple):
    number: int
    """Rows count from 1, as the output's lines do."""
    id: Any = None
    is_openai: bool = False
    """Whether it is a line of OpenAI's batch format, and so is answered in that format."""
    path: str | None = None
    """It is None for an instance, which can share a request with its neighbours."""
    payload: bytes = b""
    problem: str | None = None
    digest: str = ""


@dataclass(frozen=True)
class RowBuilder:
    model: str
    inputs: Sequence[ModelInput] | None
    """They are empty for a handler that declares none, and None for an engine with no description, such as vLLM."""
    gives_embeddings: bool
    columns: Mapping[str, str]
    """By input, the column that the user has named for it."""

    def is_known(self, name: str) -> bool:
        usual = _USUAL_NAMES if len(self._names) < 2 or self._has_optional_pair else ()
        return name in (*usual, *map(plain, [*self.columns.values(), *self._names]))

    def build(self, number: int, record: Record) -> BatchRow:
        fields = {plain(name): value for name, value in record.value.items()} if isinstance(record.value, dict) else {}
        row = BatchRow(
            number,
            id=next((_finite(fields[name]) for name in _ID_FIELDS if name in fields), None),
            is_openai="body" in fields and not fields.keys().isdisjoint(("url", "custom id")) and not record.is_text,
        )
        try:
            if record.problem:
                raise ReadError(record.problem)
            path, content = self._request(record, fields, is_openai=row.is_openai)
            row = row._replace(path=path, payload=request_routes.encoded(content))
        except ReadError as error:
            row = row._replace(problem=f"{record.place} {error}")
        identity = json.dumps([self.model, row.id, row.path]).encode() + row.payload
        return row._replace(digest=hashlib.sha256(identity).hexdigest()[:_DIGEST_CHARACTERS])

    @property
    def _names(self) -> list[str]:
        return [each.name for each in self.inputs or ()]

    @property
    def _has_optional_pair(self) -> bool:
        return self._names == ["text", "text_pair"]

    def _request(self, record: Record, fields: Mapping[str, Any], *, is_openai: bool) -> tuple[str | None, Any]:
        if not isinstance(record.value, dict) or fields.keys() == {"b64"}:
            if self.inputs is not None:
                return None, _finite(record.value)
            return self._whole({"prompt": record.value})
        if is_openai:
            return self._whole(*request_routes.unwrapped(record.value))
        if not (record.is_text or self.columns) and self._is_request(record.value):
            return self._whole({name: value for name, value in record.value.items() if plain(name) not in _ID_FIELDS})
        if self.inputs:
            return None, self._instance(self.inputs, fields, is_text=record.is_text)
        if self.inputs is not None:
            return None, self._undeclared_instance(record, fields)
        # With no description of the model, the column's name says what is asked of it.
        name, column = next(iter(self.columns.items()), ("prompt" if "prompt" in fields else "input",) * 2)
        if plain(column) not in fields:
            raise ReadError("has no column prompt, to be completed, or input, to be embedded; name one with --column")
        return self._whole({name or "prompt": fields[plain(column)]})

    def _is_request(self, value: Mapping[str, Any]) -> bool:
        """`input` and `prompt` are OpenAI's fields, but also what people call a column of any model's."""
        if not value.keys().isdisjoint(("instances", "inputs", "messages")):
            return True
        if not self.inputs:
            return self.inputs is None and not value.keys().isdisjoint(("input", "prompt"))
        if "input" in value:
            return self.gives_embeddings
        return "prompt" in value and any(plain(name) not in ("prompt", *_ID_FIELDS) for name in value)

    def _whole(self, body: dict[str, Any], route: str | None = None) -> tuple[str, Any]:
        route = route or request_routes.route_of_body(body)
        service = self.model.partition(":")[0]
        if route in request_routes.OPENAI_ROUTES.values():
            names_adapter = str(body.get("model")).startswith(f"{service}:")
            body = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
            body["model"] = body["model"] if names_adapter else self.model
        return route.format(service), body

    def _instance(self, inputs: Sequence[ModelInput], fields: Mapping[str, Any], *, is_text: bool) -> Any:
        found = {}
        for place, each in enumerate(inputs):
            named = self.columns.get(each.name) or (self.columns.get("") if place == 0 else None)
            is_only = place == 0 and (len(inputs) == 1 or self._has_optional_pair)
            wanted = [plain(named)] if named else [plain(each.name), *(_USUAL_NAMES if is_only else ())]
            if column := next((name for name in wanted if name in fields), None):
                value = fields[column]
                if is_only and is_text and not value:
                    raise ReadError(f"has nothing in the column {column!r}")
                found[each.name] = _finite(_number(column, value) if is_text and each.is_numeric else value)
            elif named:
                raise ReadError(f"has no column {named!r}")
        if not found:
            raise ReadError(f"has none of the model's inputs, {', '.join(self._names)}; see --column")
        return found

    def _undeclared_instance(self, record: Record, fields: Mapping[str, Any]) -> Any:
        """The named columns are the inputs, or else all but the row's id."""
        names = [name or column for name, column in self.columns.items()]
        names = names or [name for name in record.value if plain(name) not in _ID_FIELDS]
        found = self._instance([ModelInput(name, is_numeric=False) for name in names], fields, is_text=record.is_text)
        for name, value in found.items():
            if record.is_text and _may_be_number(value):
                raise ReadError(
                    f"may have a number or a text in {name!r}; declare the model's inputs, or use JSON Lines"
                )
        return found


def _may_be_number(cell: str) -> bool:
    try:
        return _number("", cell) is not None
    except ReadError:
        return False


def _number(column: str, cell: str) -> Any:
    """A cell may hold a list, as in [1, 2]. An empty one is a missing value."""
    try:
        return json.loads(cell.lower()) if cell.startswith("[") or cell.lower() in ("true", "false") else _scalar(cell)
    except (ValueError, RecursionError):
        raise ReadError(f"has no number in the column {column!r}") from None


def _scalar(cell: str) -> float | None:
    if not cell:
        return None
    return int(cell) if cell.lstrip("-").isdigit() else float(cell)


def _finite(value: Any) -> Any:
    """Tables write a missing number as NaN, which JSON lacks."""
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
