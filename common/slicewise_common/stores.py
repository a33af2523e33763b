"""Opens S3 and Google Cloud Storage through obstore, with credentials from the usual variables."""

import os
from datetime import timedelta
from typing import Any

from obstore.store import GCSStore, S3Store

_MAX_REASON_CHARACTERS = 1000


def open_store(scheme: str, bucket: str, stall: timedelta, retries: int = 0) -> S3Store | GCSStore:
    # The time limit is on silence, not on a whole file.
    client: Any = {"read_timeout": stall, "connect_timeout": stall, "timeout": timedelta(days=1), "allow_http": True}
    options: Any = {"client_options": client, "retry_config": {"max_retries": retries}}

    def has(*names: str) -> bool:
        return any(os.environ.get(name) for name in names)

    def is_set(name: str) -> bool:
        return os.environ.get(name, "").lower() == "true"

    # With no key, obstore asks the machine's metadata service. The clouds' own switches for that are honoured here.
    if scheme == "s3":
        keys = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_FULL_URI")
        if is_set("AWS_EC2_METADATA_DISABLED") and not has(*keys):
            options["skip_signature"] = True
        return S3Store(bucket, **options)
    keys = ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_KEY", "GOOGLE_APPLICATION_CREDENTIALS")
    if is_set("GOOGLE_SKIP_SIGNATURE") or (is_set("NO_GCE_CHECK") and not has(*keys)):
        options["skip_signature"] = True
        # For a write, obstore gets a token even so, and would ask the metadata service for it.
        options["credential_provider"] = lambda: {"token": "", "expires_at": None}
    return GCSStore(bucket, **options)


def reason_of(error: Exception) -> str:
    return " ".join(str(error).partition("\n\nDebug source")[0].split())[:_MAX_REASON_CHARACTERS]
