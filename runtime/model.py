"""One served version of a model, and how it is loaded."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from symserve.config import ModelSettings
from symserve.errors import ModelError
from symserve.labels import check_labels, read_labels
from symserve.limits import Limits
from symserve.metadata import Metadata
from symserve.runtime.batching import Batcher
from symserve.runtime.files import Reading
from symserve.runtime.monitoring.sampler import Sampler
from symserve.runtime.rows import examine
from symserve.runtime.session import Session

log = logging.getLogger("symserve")


@dataclass(frozen=True, eq=False)
class Model:
    """Whoever holds one can go on using it. Its memory is freed when the last holder lets go."""

    name: str
    version: str
    session: Session
    batcher: Batcher
    settings: ModelSettings
    #: The file's, with the configured labels and preprocessing laid over it.
    metadata: Metadata
    sampler: Sampler | None

    def check_can_replace(self, old: "Model") -> None:
        """Failing on made-up inputs proves nothing, unless the old model runs on the same."""
        session, error = self.session, self.session.warm_up_error
        if error and session.inputs == old.session.inputs and old.session.example_shapes:
            raise ModelError(f"it fails on inputs that the served model takes: {error}")

    def close(self) -> None:
        """Requests that wait, or come late, are still answered."""
        self.batcher.close()
        if self.sampler:
            self.batcher.observer = None
            self.sampler.close()


class Converter(Protocol):
    """The runtime does not know the converter; the command line hands it one."""

    def convert(self, reading: Reading, settings: ModelSettings) -> Path:
        """The ONNX file made from a checkpoint. Called in a thread."""

    def stop(self) -> None:
        """Make the conversion in progress fail at once, and any later one."""


def load_model(
    name: str,
    version: str,
    reading: Reading,
    settings: ModelSettings,
    limits: Limits,
    converter: Converter | None,
) -> Model:
    """Blocks until the model is warm."""
    source = reading.source
    reading.add(*source.files)
    if isinstance(settings.labels, str):
        reading.add(Path(settings.labels))
    if source.fault:
        raise ModelError(source.fault)
    if not source.is_onnx and converter:
        for part in source.files:
            reading.check_inside(part)
        file = converter.convert(reading, settings)
    elif options := settings.conversion_options():
        raise ModelError(f"it is ONNX already, so {' and '.join(options)} cannot apply")
    else:
        file = reading.onnx_file()
    try:
        session = Session(file, settings.device, settings.threads, accelerate=settings.accelerate)
    except ModelError as error:
        raise ModelError(str(error).replace(str(file), str(source.path))) from None
    behaviour = examine(session)
    _ = session.is_recurrent  # read now, as the file may since have been replaced
    metadata = _overlaid(session, settings)
    reading.check_unchanged()
    if session.other_outputs:
        log.warning(
            "%r: only tensors are served, which leaves out %s (scikit-learn models: export "
            "with zipmap=False)",
            name,
            session.other_outputs,
        )
    batcher, sampler = Batcher(session, behaviour, limits), None
    if settings.monitor.enabled:
        by_rows = behaviour.batching_obstacle is None
        sampler = Sampler(name, session, settings.monitor, by_rows=by_rows)
        batcher.observer = sampler.observe
    return Model(name, version, session, batcher, settings, metadata, sampler)


def _overlaid(session: Session, settings: ModelSettings) -> Metadata:
    """Settings that do not suit the model fail its load, not its requests."""
    metadata = session.metadata
    if (labels := settings.labels) is not None:
        names = read_labels(Path(labels)) if isinstance(labels, str) else labels
        check_labels(names, [spec.shape for spec in session.outputs.values()])
        metadata = replace(metadata, labels=names)
    if settings.preprocessing:
        from symserve.images import ImageInput

        ImageInput(session.inputs, settings.preprocessing)
        metadata = replace(metadata, preprocessing=settings.preprocessing)
    return metadata
