"""Imitates a container's own file system, network and DNS.

A pod's process sees this machine. So wherever its arguments, environment or ConfigMaps name a mount path, a
Service or the wildcard address, they are rewritten to their local equivalents.
"""

import asyncio
import base64
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from slicewise.api.schema import Json
from slicewise.api.service import Key
from slicewise.kube.client import SERVICE_ACCOUNTS, Kind, Kubernetes
from slicewise.local.agent.claims import CLAIMS, VOLUMES
from slicewise.local.agent.images import EXTRA_IMAGES_VARIABLE, Image, extra_images
from slicewise.local.agent.nvidia.cards import Slot
from slicewise.local.host import pki
from slicewise.local.host.home import Home
from slicewise.local.host.network import Network

_SERVICE_NAME = re.compile(r"\b([a-z0-9-]+)\.([a-z0-9-]+)\.svc(?:\.cluster\.local)?\b")
_REFERENCE = re.compile(r"\$(\$|\(([^)]*)\))")
_DNS_SECONDS = 0.2
_TOKEN_SECONDS = 365 * 24 * 3600


def _switched_on() -> asyncio.Event:
    power = asyncio.Event()
    power.set()
    return power


class SetupError(Exception):
    """Something that the pod names is missing. The text follows the kubelet's."""


@dataclass(frozen=True)
class SandboxHost:
    """What all pods share."""

    kubernetes: Kubernetes
    home: Home
    network: Network
    resolve: Callable[[Key], str | None]
    resolve_pod: Callable[[Key], str | None]


@dataclass
class Sandbox:
    host: SandboxHost
    pod: Json
    address: str
    gpus: list[Slot] | None
    """None if the node could not give it those that it asked for."""
    _volumes: dict[str, Path] = field(default_factory=dict)
    power: asyncio.Event = field(default_factory=_switched_on, kw_only=True)
    """It is set while the pod's node is up."""

    @property
    def folder(self) -> Path:
        return self.host.home.state / "pods" / str(self.pod["metadata"]["uid"])

    @property
    def container(self) -> Json:
        """The first of the main containers, whose ports a Service names."""
        container: Json = self.pod["spec"]["containers"][0]
        return container

    def termination_log(self, container: Json) -> Path:
        return self.folder / f"{container['name']}.termination-log"

    async def mount(self) -> None:
        volumes = {volume["name"]: volume for volume in self.pod["spec"].get("volumes", [])}
        self._volumes = {name: await self._folder_of(volume) for name, volume in volumes.items()}
        for name, volume in volumes.items():
            try:
                await self._fill(self._volumes[name], volume)
            except SetupError as error:
                raise SetupError(f'MountVolume.SetUp failed for volume "{name}" : {error}') from None

    async def refresh_volumes(self) -> None:
        for volume in self.pod["spec"].get("volumes", []):
            if "secret" in volume or "configMap" in volume:
                await self._fill(await self._folder_of(volume), volume)

    async def environment(self, container: Json, image: Image) -> dict[str, str]:
        variables: dict[str, str] = {}
        for source in container.get("envFrom", []):
            kind = "secret" if "secretRef" in source else "configMap"
            data = await self._data(kind, source[f"{kind}Ref"])
            variables |= {source.get("prefix", "") + name: value.decode() for name, value in data.items()}
        for variable in container.get("env", []):
            value = await self._value(variable)
            if value is not None:
                variables[variable["name"]] = value if "valueFrom" in variable else _expanded(value, variables)
        own = {"PATH": f"{image.programs}:/usr/bin:/bin", "HOME": str(self.folder), "PYTHONUNBUFFERED": "1"}
        own |= {"HOSTNAME": self.pod["metadata"]["name"], "KUBECONFIG": str(self.folder / "kubeconfig")}
        own |= {"NVIDIA_VISIBLE_DEVICES": ",".join(f"{each.kind}-{each.gpu}-{each.place}" for each in self.gpus or ())}
        translated = {name: self._translate(value, container) for name, value in variables.items()}
        return own | image.environment | translated

    def command(self, container: Json, image: Image, environment: dict[str, str]) -> list[str]:
        program, *arguments = container.get("command", [image.entrypoint]) + container.get("args", [])
        found = shutil.which(program, path=image.programs)
        if found is None:
            raise SetupError(f'exec: "{program}": executable file not found in $PATH')
        # The scheduler has granted a simulated GPU, so the model runs on the CPU.
        if self.gpus:
            arguments = ["--device=cpu" if each == "--device=cuda" else each for each in arguments]
        return [found, *(_expanded(self._translate(each, container), environment) for each in image.adapt(arguments))]

    def _translate(self, text: str, container: Json) -> str:
        def service(name: re.Match[str]) -> str:
            if name.groups() == ("kubernetes", "default"):
                return self.host.network.api_server.removeprefix("https://")
            return self.host.resolve(Key(name[2], name[1])) or name[0]

        text = _SERVICE_NAME.sub(service, re.sub(r"(?<![\d.])0\.0\.0\.0\b", self.address, text))
        mounts = {
            mount["mountPath"].rstrip("/"): self._volumes[mount["name"]] / mount.get("subPath", "")
            for mount in container.get("volumeMounts", [])
        }
        mounts[container.get("terminationMessagePath", "/dev/termination-log")] = self.termination_log(container)
        paths = "|".join(map(re.escape, sorted(mounts, key=len, reverse=True)))
        pattern = rf"(^|[\s=\"']|file://)({paths})(?=$|[\s/\"'])"
        return re.sub(pattern, lambda found: f"{found[1]}{mounts[found[2]]}", text)

    async def _folder_of(self, volume: Json) -> Path:
        if image := volume.get("image"):
            folder = extra_images().get(image["reference"])
            if folder is None:
                raise SetupError(f"the local cluster mounts only the images in {EXTRA_IMAGES_VARIABLE}")
            return folder
        if claimed := volume.get("persistentVolumeClaim"):
            get = self.host.kubernetes.get
            claim = await get(CLAIMS, Key(self.pod["metadata"]["namespace"], claimed["claimName"]))
            bound = claim and await get(VOLUMES, Key("", claim["spec"]["volumeName"]))
            if not bound or "hostPath" not in bound["spec"]:
                raise SetupError(f"the claim {claimed['claimName']} is not bound to a hostPath volume")
            volume = bound["spec"]
        return Path(volume["hostPath"]["path"]) if "hostPath" in volume else self.folder / "volumes" / volume["name"]

    async def _fill(self, folder: Path, volume: Json) -> None:
        if volume.keys() & {"hostPath", "image", "persistentVolumeClaim"}:
            return
        files: dict[str, bytes] = {}
        if source := volume.get("configMap"):
            files = await self._data("configMap", source)
        elif source := volume.get("secret"):
            files = await self._data("secret", source | {"name": source["secretName"]})
        elif volume["name"].startswith("kube-api-access-"):
            files = await self._credentials()
        elif "emptyDir" not in volume:
            raise SetupError("the local cluster has only emptyDir, configMap, secret, hostPath and claimed volumes")
        if source and "items" in source:
            files = {item["path"]: files[item["key"]] for item in source["items"] if item["key"] in files}
        _write(folder, files)

    async def _credentials(self) -> dict[str, bytes]:
        metadata = self.pod["metadata"]
        authority = self.host.home.pki("ca.crt")
        account = SERVICE_ACCOUNTS.path(metadata["namespace"], self.pod["spec"]["serviceAccountName"])
        bound = {"apiVersion": "v1", "kind": "Pod", "name": metadata["name"], "uid": metadata["uid"]}
        request = {"spec": {"boundObjectRef": bound, "expirationSeconds": _TOKEN_SECONDS}}
        token = (await self.host.kubernetes.request("POST", f"{account}/token", request))["status"]["token"]
        trust = {"certificate-authority": str(authority)}
        pki.write_kubeconfig(self.folder / "kubeconfig", self.host.network.api_server, trust, {"token": token})
        return {"token": token.encode(), "ca.crt": authority.read_bytes(), "namespace": metadata["namespace"].encode()}

    async def _value(self, variable: Json) -> str | None:
        source = variable.get("valueFrom", {})
        if path := source.get("fieldRef", {}).get("fieldPath"):
            part, _, name = path.partition(".")
            return self.address if part == "status" else str(self.pod[part].get(name, ""))
        for kind in ("secret", "configMap"):
            if reference := source.get(f"{kind}KeyRef"):
                value = (await self._data(kind, reference)).get(reference["key"])
                if value is None and not reference.get("optional"):
                    raise SetupError(f"couldn't find key {reference['key']} in {kind} {reference['name']}")
                return None if value is None else value.decode()
        return await self._resolved(str(variable.get("value", "")))

    async def _resolved(self, value: str) -> str:
        """Turns the name of a pod of the same StatefulSet's Service into its address, once that pod has one."""
        namespace = self.pod["metadata"]["namespace"]
        name = value.removesuffix(f".{self.pod['spec'].get('subdomain')}.{namespace}")
        if name == value:
            return value
        while (address := self.host.resolve_pod(Key(namespace, name))) is None:  # noqa: ASYNC110 - as DNS is polled.
            await asyncio.sleep(_DNS_SECONDS)
        return address

    async def _data(self, kind: str, reference: Json) -> dict[str, bytes]:
        key = Key(self.pod["metadata"]["namespace"], reference["name"])
        found = await self.host.kubernetes.get(Kind("v1", f"{kind.lower()}s"), key)
        if found is None and not reference.get("optional"):
            raise SetupError(f'{kind.lower()} "{key.name}" not found')
        data = (found or {}).get("data", {})
        binary = data if kind == "secret" else (found or {}).get("binaryData", {})
        # All containers of the operator's pods mount the user's volumes at the same paths.
        text = (
            {} if kind == "secret" else {name: self._translate(value, self.container) for name, value in data.items()}
        )
        encoded = {name: value.encode() for name, value in text.items()}
        return encoded | {name: base64.b64decode(value) for name, value in binary.items()}


def _expanded(text: str, variables: dict[str, str]) -> str:
    """As in the kubelet, $$ is a dollar sign, and $(NAME) stays as it is unless there is such a variable."""
    return _REFERENCE.sub(lambda found: "$" if found[1] == "$" else variables.get(found[2], found[0]), text)


def _write(folder: Path, files: dict[str, bytes]) -> None:
    """A reader never sees half a file, and new files are there before old ones go."""
    folder.mkdir(parents=True, exist_ok=True)
    unfinished = folder.with_name(f"{folder.name}.new")
    for name, content in files.items():
        if (folder / name).is_file() and (folder / name).read_bytes() == content:
            continue
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_bytes(content)
        unfinished.replace(folder / name)
    for path in folder.iterdir():
        if path.is_file() and path.name not in files:
            path.unlink()
