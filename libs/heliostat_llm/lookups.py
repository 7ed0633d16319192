"""What a Serve config only points to: LLM configs by path, architectures and LoRA adapters."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from heliostat.config.parsing.document import Document, did_you_mean, read_text
from heliostat.config.parsing.json_reader import load_json
from heliostat.errors import InvalidInputError


@dataclass
class LocalFiles:
    beside: Path
    """The folder of the Serve config. It is tried after the working directory, which Ray uses."""
    model_dirs: Mapping[str, Path] = field(default_factory=dict)
    lora_dirs: Mapping[str, Path] = field(default_factory=dict)
    list_buckets: bool = False
    warnings: list[str] = field(default_factory=list)

    def llm_config(self, path: Document) -> Document:
        found = self._find(path.data)
        if found is None and ("://" in path.data or "@" in path.data):
            # An address may hold a password or a signature, so it is not quoted.
            raise path.error("there is no such file; give a local path, not an address")
        if found is None:
            raise path.error(
                f"there is no file {path.data[:200]!r} in the working directory or in {self.beside}"
                if "\n" not in path.data
                else "must be an LLM config or its path, not text; remove the | before it"
            )
        return Document.parse(read_text(found), str(found))

    def architecture(self, model_id: str, source: str | None) -> str | None:
        if model_id in self.model_dirs:
            return _architecture(self.model_dirs[model_id] / "config.json")
        found = self._find(f"{source}/config.json") if source else None
        try:
            return _architecture(found) if found else None
        except InvalidInputError as error:
            self.warnings.append(f"the architecture of {model_id} is unknown: {error}")
            return None

    def adapters(self, model_id: str, uri: str) -> int | None:
        if (folder := self.lora_dirs.get(model_id)) is not None:
            try:
                return sum(each.is_dir() for each in folder.iterdir())
            except OSError as error:
                raise InvalidInputError(f"cannot list {folder}: {error.strerror}") from error
        if not self.list_buckets:
            return None
        try:
            return _folders_in_bucket(uri)
        except InvalidInputError:
            raise
        except Exception as error:
            # Each store's client has its own errors, whose text may quote a signed address.
            cause = type(error).__name__
            self.warnings.append(f"the adapters of {model_id} could not be listed ({cause})")
            return None

    def strays(self, model_ids: Iterable[str], lora_ids: Iterable[str]) -> Iterator[str]:
        """A sentence for each folder that was given for a model which is not there."""
        for given, known, what in (
            (self.model_dirs, list(model_ids), "model"),
            (self.lora_dirs, list(lora_ids), "model with a LoRA path"),
        ):
            for name in given.keys() - set(known):
                yield f"no {what} has the id {name!r}{did_you_mean(name, known)}"

    def _find(self, name: str) -> Path | None:
        try:
            return next((each for each in (Path(name), self.beside / name) if each.is_file()), None)
        except OSError:
            return None


def _architecture(path: Path) -> str:
    config = load_json(path, strict=False)
    names = config.get("architectures") if isinstance(config, dict) else None
    if not (isinstance(names, list) and names and isinstance(names[0], str) and names[0]):
        raise InvalidInputError(f"{path} lists no `architectures`")
    return names[0]


def _folders_in_bucket(uri: str) -> int:
    try:
        from fsspec.core import url_to_fs

        # fsspec has no scheme `azure`, and its `abfss` reads the same addresses.
        store, path = url_to_fs(uri.replace("azure://", "abfss://", 1))
    except ImportError as error:
        raise InvalidInputError(
            "listing a bucket needs heliostat[buckets] and the store's own package: "
            "s3fs, gcsfs or adlfs"
        ) from error
    entries = store.ls(path, detail=True)
    # Some stores list the folder's own marker beside its contents.
    return sum(
        each["type"] == "directory" and each["name"].strip("/") != path.strip("/")
        for each in entries
    )
