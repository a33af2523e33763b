"""The few fields of an InferenceService that its namespace's router depends on.

They are parsed apart from the rest. A service whose spec is not valid keeps running, and must keep its API keys, its
pinned weights, its adapters and its place in a pool.
"""

from pydantic import AliasPath, BaseModel, Field


class PinnedRevision(BaseModel):
    name: str
    pinned: str | None = Field(None, validation_alias=AliasPath("pin", "version"))
    model_pool: str | None = Field(None, validation_alias="modelPool")


class ListedAdapter(BaseModel):
    name: str
    uri: str
    id: str
    version: str | None = None


class RoutedService(BaseModel):
    namespace: str = Field(validation_alias=AliasPath("metadata", "namespace"))
    name: str = Field(validation_alias=AliasPath("metadata", "name"))
    uid: str = Field(validation_alias=AliasPath("metadata", "uid"))
    api_key_secret: str = Field("", validation_alias=AliasPath("spec", "traffic", "apiKeySecretName"))
    tls_secret: str = Field("", validation_alias=AliasPath("spec", "traffic", "tls", "secretName"))
    failover_secret: str = Field("", validation_alias=AliasPath("spec", "traffic", "failover", "secretName"))
    revisions: list[PinnedRevision] = Field([], validation_alias=AliasPath("status", "revisions"))
    draining: list[PinnedRevision] = Field([], validation_alias=AliasPath("status", "draining"))
    adapters: list[ListedAdapter] = Field([], validation_alias=AliasPath("status", "adapters"))
