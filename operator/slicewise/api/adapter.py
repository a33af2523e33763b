"""Types for the LoRA adapters that a language model serves beside its base weights."""

import re
from typing import Annotated, ClassVar

from pydantic import Field

from slicewise.api.schema import ShortName, Struct, Text, ValidationRule
from slicewise.api.template import URI_PATTERN


class Adapter(Struct):
    """A LoRA adapter in PEFT's format. It is no part of the revision, so adding or removing one restarts no pod."""

    name: ShortName
    """A request asks for the adapter with the model SERVICE:NAME."""
    uri: Annotated[Text, Field(max_length=2048)]
    """Where the adapter is, in any form that model.uri takes but oci://."""

    rules: ClassVar[tuple[ValidationRule, ...]] = (
        ValidationRule(
            f"self.uri.matches('{URI_PATTERN}')",
            lambda self: bool(re.match(URI_PATTERN, self.uri)),
            "must be hf://org/name[@revision], s3://, gs://, https://, pvc://claim/path or file:///absolute/path",
            field="uri",
        ),
    )

    @property
    def key(self) -> str:
        return self.name


class AdapterStatus(Struct):
    """How far the pods are with one adapter. They get their list from these entries."""

    name: str
    """Its name in the spec."""
    uri: str
    """Its URI in the spec."""
    id: str
    """It changes when the adapter is added or its URI changes, which makes the pods read that URI."""
    version: str | None = None
    """What the first pod loaded: a commit of the Hub, or a digest of the files. Every other pod loads the same."""
    ready_replicas: int = 0
    """How many ready pods serve that version."""
    message: str | None = None
    """Why a pod cannot load it."""
