"""A study's encoders, each pinned to the files that it had when the study first used it."""

import hashlib

from pydantic import ValidationError

from tunesemble.core.config.architecture import BertArchitecture, TransformersArchitecture
from tunesemble.core.config.exported import tokenizer_file
from tunesemble.core.config.schema import Section
from tunesemble.core.errors import InputError
from tunesemble.core.models.pretrained import Pretrained, Source, file_digests, locate, read_pretrained
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.folder import MANIFEST, StudyFolder
from tunesemble.core.store.storage import Damaged, Storage
from tunesemble.core.store.token_store import read_tokenizer, store_tokens


class EncoderChanged(InputError):
    """No fault of the trial that noticed it, which can go on once the encoder is restored."""


class Pin(Section):
    name: str
    # The hub's commit; None for a folder.
    revision: str | None
    # The SHA-256 of each file, by which a folder or a copy on a cluster is known.
    files: dict[str, str]
    architecture: BertArchitecture | TransformersArchitecture
    # The digest of the tokenizer, which the study folder keeps.
    tokenizer: str


class StudyEncoders:
    """The study folder need not exist yet. Only `pin_encoder` writes to it."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._found: dict[str, Pretrained] = {}

    def find(self, name: str) -> Pretrained:
        if name not in self._found:
            self._found[name] = self._find(name)
        return self._found[name]

    def _find(self, name: str) -> Pretrained:
        pin = _read_pin(self.storage, name)
        source = locate(name, pin.revision if pin else None)
        if pin:
            _refuse_changed(self.storage, pin, source)
        # A study from before there were pins has only its trials to say how it read the encoder.
        trials = StudyFolder(self.storage.url()).trials() if not pin and self.storage.exists(MANIFEST) else []
        specs = (trial.spec for trial in trials if isinstance(trial.spec, ModelSpec))
        known = pin or next((spec for spec in specs if spec.recipe.encoder == name), None)
        if known and self.storage.exists(tokenizer_file(known.tokenizer)):
            return Pretrained(
                source, known.architecture, read_tokenizer(self.storage, known.tokenizer).decode()
            )
        return read_pretrained(source)


def pin_encoder(folder: StudyFolder, pretrained: Pretrained) -> None:
    """Makes the encoder ready for trials: its tokens are stored, and from now on it must not change."""
    source = pretrained.source
    store_tokens(folder, pretrained)
    if pin := _read_pin(folder.storage, source.name):
        _refuse_changed(folder.storage, pin, source)
        return
    pin = Pin(
        name=source.name,
        revision=source.revision,
        files=file_digests(source),
        architecture=pretrained.architecture,
        tokenizer=pretrained.tokenizer_digest,
    )
    folder.storage.write_json(_pin_file(source.name), pin.model_dump(mode="json"))


def _pin_file(name: str) -> str:
    return f"pins/{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"


def _read_pin(storage: Storage, name: str) -> Pin | None:
    file = _pin_file(name)
    try:
        return Pin.model_validate(storage.read_json(file)) if storage.exists(file) else None
    except (Damaged, ValidationError):
        raise Damaged(
            f"{storage.url(file)} is damaged. Restore it, or delete it to go on with {name} as it is now."
        ) from None


def _refuse_changed(storage: Storage, pin: Pin, source: Source) -> None:
    if pin.revision and pin.revision == source.revision:
        return
    now = file_digests(source)
    # A commit never gains files, but a copy of it may hold optional ones that the first did not.
    names = pin.files if pin.revision else pin.files | now
    if changed := [name for name in names if pin.files.get(name) != now.get(name)]:
        raise EncoderChanged(
            f"The encoder {pin.name!r} has changed since {storage.url()} first used it "
            f"({', '.join(changed)}), so its trials would mix two encoders. Restore it, give the new one a "
            "folder of its own, or start another study folder with --out."
        )
