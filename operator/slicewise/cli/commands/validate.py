"""`slicewise validate` checks manifests without a cluster."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from slicewise_common.adapters import UnmountedClaimError, resolve_claim
from slicewise_common.files import ReadError

if TYPE_CHECKING:
    from slicewise.api.spec import Spec


def validate(
    files: Annotated[list[Path], typer.Argument(help="Manifests, folders of them, or - for standard input.")],
) -> None:
    """Check Slicewise's manifests offline, for invalid fields and for pods that could not run.

    Other kinds are ignored.
    """
    verdicts = [verdict for given in files for path in _expand(given) for verdict in _check(path)]
    for is_valid, text in verdicts:
        typer.echo(text, err=not is_valid)
    if not verdicts:
        typer.echo("no InferenceService, ModelPool or GPUPool of slicewise.dev was found", err=True)
    if not verdicts or not all(is_valid for is_valid, _ in verdicts):
        raise typer.Exit(1)


def _expand(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(each for each in path.iterdir() if each.suffix in (".yaml", ".yml", ".json"))


def _check(path: Path) -> Iterator[tuple[bool, str]]:
    """Yields whether each manifest in the file is valid, and a line to print for it or for each of its errors."""
    from slicewise.api import names
    from slicewise.api.spec import Spec
    from slicewise.cli import documents
    from slicewise.crds import validation
    from slicewise.policy.model_pools.pods import ANY_MODEL

    try:
        for document in filter(validation.is_ours, documents.load(path)):
            where = f"{path}: {documents.name_of(document)}"
            errors = list(map(str, validation.field_errors(document)))
            if not errors and document["kind"] == names.KIND:
                errors = list(_mistakes(validation.spec_of(document), where))
            elif not errors and document["kind"] == names.MODEL_POOL_KIND:
                pool = validation.pool_spec_of(document)
                errors = list(_mistakes(Spec(model=ANY_MODEL, gpu=pool.gpu, pod=pool.pod), where))
            yield from ((not errors, f"{where}: {each}") for each in errors or ["valid"])
    except ReadError as error:
        yield False, f"{path}: {error}"


def _mistakes(spec: "Spec", where: str) -> Iterator[str]:
    """Yields what would keep pods from running, and prints a warning for what depends on the cluster."""
    from slicewise.policy.pods import spec_checks
    from slicewise.workloads import adapters

    for mistake in spec_checks.of_spec(spec):
        if mistake.is_certain:
            yield str(mistake)
        else:
            typer.echo(f"{where}: warning: {mistake}", err=True)
    claims = adapters.mounted_claims(spec.template())
    for index, adapter in enumerate(spec.adapters):
        try:
            resolve_claim(adapter.uri, claims)
        except UnmountedClaimError as error:
            yield f"spec.adapters[{index}].uri: {error}"
    if spec.pod:
        from slicewise.crds import pod_validation  # The Kubernetes client is slow to import.

        yield from map(str, pod_validation.field_errors(spec.pod))
