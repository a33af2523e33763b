"""What to serve, and how."""

from dataclasses import dataclass
from enum import StrEnum


class Device(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


class TaskName(StrEnum):
    TEXT_CLASSIFICATION = "text-classification"


@dataclass(frozen=True)
class Settings:
    uri: str
    name: str
    task: TaskName | None = None
    handler: str | None = None
    device: Device = Device.AUTO
    max_batch_size: int = 32
    max_batch_wait: float = 0.002
