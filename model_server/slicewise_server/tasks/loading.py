"""Choosing and building the task for a model's folder."""

import json
from pathlib import Path

import torch

from slicewise_server.errors import LoadError
from slicewise_server.settings import Settings, TaskName
from slicewise_server.tasks.handler import Handler
from slicewise_server.tasks.task import Task


def load_task(folder: Path, settings: Settings, device: torch.device) -> Task:
    if settings.handler:
        return Handler.load(folder, settings.handler, device)
    architectures = _architectures(folder)
    if settings.task is None and not any(name.endswith("ForSequenceClassification") for name in architectures):
        raise LoadError(
            f"there is no built-in task for {' or '.join(architectures) or 'this model'}; "
            f"the tasks are {', '.join(TaskName)}, and anything else needs a handler"
        )
    # Importing transformers takes seconds that a handler need not wait.
    from slicewise_server.tasks.text_classification import TextClassification

    return TextClassification(folder, device)


def _architectures(folder: Path) -> list[str]:
    config = folder / "config.json"
    if not config.is_file():
        raise LoadError(f"{folder} has no config.json; for a model that is not from transformers, name a handler")
    try:
        return list(json.loads(config.read_bytes()).get("architectures") or [])
    except (ValueError, AttributeError) as error:
        raise LoadError(f"{config} is not a JSON object: {error}") from error
