"""Models from the Hugging Face Hub."""

from pathlib import Path

from huggingface_hub import errors, snapshot_download

from slicewise_server.errors import LoadError, one_line

# Repositories often hold the same weights in several formats.
_CONFIG_TOKENIZER_AND_WEIGHTS = ["*.json", "*.txt", "*.model", "*.safetensors"]


def download(location: str, *, everything: bool) -> Path:
    repository, _, revision = location.strip("/").partition("@")
    credentials = "set HF_TOKEN, in a Secret that spec.model.secretName names"
    try:
        return Path(
            snapshot_download(
                repository,
                revision=revision or None,
                allow_patterns=None if everything else _CONFIG_TOKENIZER_AND_WEIGHTS,
                ignore_patterns=None if everything else ["*/*"],
            )
        )
    except errors.GatedRepoError as error:
        raise LoadError(f"hf://{repository} is gated; accept its terms and {credentials}") from error
    except errors.RepositoryNotFoundError as error:
        raise LoadError(f"hf://{repository} was not found; if it is private, {credentials}") from error
    except errors.RevisionNotFoundError as error:
        raise LoadError(f"hf://{repository} has no revision {revision!r}") from error
    except Exception as error:
        raise LoadError(f"cannot download hf://{location}: {one_line(error)}") from error
