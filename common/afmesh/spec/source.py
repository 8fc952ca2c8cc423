"""Finds a model's files, in a folder or on Hugging Face. What is in the cache never waits for the network."""

import contextlib
import json
import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from afmesh.runtime.config import ModelConfig
from afmesh.runtime.errors import StartupError
from afmesh.spec.families import read_spec
from afmesh.spec.model import ModelSpec
from afmesh.spec.overrides import overridden, with_one_rope
from afmesh.spec.quantization import MODELOPT_FILE
from afmesh.v1.registry_pb2 import MeshConfig

log = logging.getLogger(__name__)

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_COMMIT = re.compile("[0-9a-f]{40}")


@dataclass(frozen=True)
class ModelSource:
    name: str
    revision: str = ""
    download_dir: str = ""
    overrides: str = ""  # of config.json, as JSON

    @classmethod
    def pin(
        cls, name: str, revision: str | None = None, download_dir: str | None = None, known_file: str = "config.json"
    ) -> "ModelSource":
        """A source that means the same files to every member: an absolute folder, or a name and a commit."""
        download_dir = os.path.abspath(os.path.expanduser(download_dir)) if download_dir else ""
        if not os.path.isdir(name):
            return cls(name, cls(name, revision or "", download_dir).require(known_file).parent.name, download_dir)
        if revision:
            log.warning("%s is a folder, so the revision %s has no effect", name, revision)
        return cls(os.path.abspath(name), "", download_dir)

    @classmethod
    def of_flags(cls, name: str, config: ModelConfig) -> "ModelSource":
        return replace(cls.pin(name, config.revision, config.download_dir), overrides=config.hf_overrides or "")

    @classmethod
    def of_mesh(cls, config: MeshConfig) -> "ModelSource":
        return cls(config.model, config.revision, config.download_dir, config.hf_overrides)

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def find(self, filename: str) -> Path | None:
        """The file, downloaded if need be, or None if the model has no such file."""
        if os.path.isdir(self.name):
            path = Path(self.name, filename)
            return path if path.is_file() else None
        from huggingface_hub.errors import HFValidationError

        try:
            return self._from_hub(filename)
        except HFValidationError:
            raise StartupError(f"{self.name} is not a folder, nor a name such as ORGANISATION/MODEL") from None
        except Exception as error:  # the hub's client raises its own errors, its HTTP library's, and OSError
            cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
            raise StartupError(
                f"{self} is not a folder, and {filename} could not be had from Hugging Face: {cause}"
            ) from None

    def _from_hub(self, filename: str) -> Path | None:
        import huggingface_hub as hub
        from huggingface_hub import constants  # which its lazy imports do not bring

        revision, cache = self.revision or None, self.download_dir or constants.HF_HUB_CACHE
        if (cached := self._cached(filename)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        if revision is not None and _COMMIT.fullmatch(revision):
            if constants.HF_HUB_OFFLINE:
                return None
            # Mirrors answer for a missing file as they do for a failure, so ask for the list, and
            # note the absence where the hub's client would have.
            if filename not in hub.list_repo_files(self.name, revision=revision):
                folder = Path(cache, "--".join(["models", *self.name.split("/")]))
                with contextlib.suppress(OSError):
                    (folder / ".no_exist" / revision).mkdir(parents=True, exist_ok=True)
                    (folder / ".no_exist" / revision / filename).touch()
                return None
        if filename.endswith(".safetensors"):
            log.info("downloading %s of %s", filename, self.name)
        return Path(hub.hf_hub_download(self.name, filename, revision=revision, cache_dir=cache))

    def _cached(self, filename: str) -> object:
        """A path as text, another object if the file is known not to exist, or None."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.name, filename, self.download_dir or None, self.revision or None)

    def require(self, filename: str) -> Path:
        if (path := self.find(filename)) is None:
            raise StartupError(f"{self.name} has no {filename}")
        return path

    def read_json(self, filename: str) -> dict[str, Any]:
        """A JSON object of the model's; empty if there is no such file."""
        if (path := self.find(filename)) is None:
            return {}
        try:
            values = json.loads(path.read_bytes())
        except ValueError as error:
            raise StartupError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise StartupError(f"{path} must hold a JSON object")
        return values

    def config(self) -> dict[str, Any]:
        return with_one_rope(overridden(self.read_json("config.json"), json.loads(self.overrides or "{}")))

    def spec(self) -> ModelSpec:
        self.require("config.json")
        config = self.config()
        return read_spec(config, {} if config.get("quantization_config") else self._modelopt())

    def _modelopt(self) -> dict[str, Any]:
        """Few models have this file, so one whose weights are in the cache without it does not ask the hub."""
        if not os.path.isdir(self.name) and self._cached(MODELOPT_FILE) is None:
            listed = any(isinstance(self._cached(filename), str) for filename in (_INDEX, _SINGLE_FILE))
            if listed and not self.needs_download():
                return {}
        return self.read_json(MODELOPT_FILE)

    def weight_map(self) -> dict[str, str]:
        """The file of each tensor; empty when one file holds them all."""
        return dict(self.read_json(_INDEX).get("weight_map", {}))

    def weight_file(self, weight_map: dict[str, str], tensor: str) -> Path:
        if weight_map and tensor not in weight_map:
            raise StartupError(f"{self.name} has no tensor {tensor}")
        return self._weights(weight_map.get(tensor, _SINGLE_FILE))

    def download_weights(self) -> None:
        for filename in self.weight_filenames():
            self._weights(filename)

    def weight_files_at_hand(self) -> dict[str, Path]:
        """By name: those that need no download."""
        look = self.find if os.path.isdir(self.name) else self._cached
        found = {filename: look(filename) for filename in self.weight_filenames()}
        return {filename: Path(path) for filename, path in found.items() if isinstance(path, str | Path)}

    def needs_download(self) -> bool:
        return not os.path.isdir(self.name) and len(self.weight_files_at_hand()) < len(self.weight_filenames())

    def weight_filenames(self) -> list[str]:
        return sorted(set(self.weight_map().values())) or [_SINGLE_FILE]

    def _weights(self, filename: str) -> Path:
        if (path := self.find(filename)) is None:
            raise StartupError(f"{self.name} has no {filename}; to serve without weights, pass --load-format dummy")
        return path
