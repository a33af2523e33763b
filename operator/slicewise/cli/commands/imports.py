"""`slicewise import` converts another platform's manifests and prints them."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from slicewise.cli import documents
from slicewise_common.files import ReadError

if TYPE_CHECKING:
    from slicewise.api.schema import Json
    from slicewise.importing.kserve.converter import Conversion

app = typer.Typer(no_args_is_help=True, help="Convert another platform's manifests.")


@app.command()
def kserve(files: Annotated[list[Path], typer.Argument(help="Manifests, or - for standard input.")]) -> None:
    """Convert KServe InferenceServices and print them. Comments in them say what needs work or was left out."""
    from slicewise.importing.kserve import model_mesh, serving_runtimes
    from slicewise.importing.kserve.converter import GROUP, Conversion

    given = [document for path in files for document in _read(path)]
    kserve_objects = [each for each in given if str(each["apiVersion"]).startswith(f"{GROUP}/")]
    runtimes = [each for each in kserve_objects if each["kind"] in serving_runtimes.KINDS]
    services = [each for each in kserve_objects if each["kind"] in ("InferenceService", "Predictor")]
    visible = [serving_runtimes.visible(each, runtimes) for each in services]
    used = [*services, *map(_runtime, services, visible)]
    for other in given:
        if other not in used:
            typer.echo(f"{documents.name_of(other)}: passed over: a {other['kind']} of {other['apiVersion']}", err=True)
    if not services:
        sys.exit(f"no InferenceService of {GROUP} was found")
    results = list(map(_convert_and_print, services, visible))
    for pool in model_mesh.pools(filter(None, results)):
        results.append(_print(documents.name_of(pool), Conversion(pool, model_mesh.todos(pool), left_out=[])))
    if not all(results):
        raise typer.Exit(1)


def _read(path: Path) -> "list[Json]":
    try:
        return list(documents.load(path))
    except ReadError as error:
        sys.exit(f"{path}: {error}")


def _runtime(document: "Json", runtimes: "dict[str, Json]") -> "Json | None":
    from slicewise.importing.kserve.converter import runtime_of
    from slicewise.importing.manifest_reader import ManifestError

    try:
        return runtime_of(document, runtimes)
    except ManifestError:  # Converting it reports this.
        return None


def _convert_and_print(document: "Json", runtimes: "dict[str, Json]") -> "Json | None":
    """Returns the manifest if it is valid."""
    from slicewise.importing.kserve.converter import convert
    from slicewise.importing.kserve.model_mesh import as_service
    from slicewise.importing.manifest_reader import ManifestError

    try:
        conversion = convert(as_service(document), runtimes)
    except ManifestError as error:
        typer.echo(f"{documents.name_of(document)}: not converted: {error}", err=True)
        return None
    return _print(documents.name_of(document), conversion)


def _print(name: str, conversion: "Conversion") -> "Json | None":
    from slicewise.crds import validation
    from slicewise.importing.kserve.places import place_of

    manifest, todos, left_out = conversion
    errors = validation.field_errors(manifest)
    comments = [("", f"Needs work: {each}") for each in todos]
    comments += [(place_of(each.path), f"Left out: {each}") for each in left_out]
    typer.echo(f"---\n{documents.write(manifest, comments)}", nl=False)
    for title, notes in (("needs work", todos), ("left out", left_out), ("not valid", errors)):
        for note in notes:
            typer.echo(f"{name}: {title}: {note}", err=True)
    return None if errors else manifest
