"""symserve baseline"""

import shutil
import sys
from pathlib import Path

import click

from symserve.cli.source import PATH, plugin_option
from symserve.cli.terminal import printable, progress
from symserve.errors import InputError, ModelError

#: Fewer say too little about how far ordinary samples lie apart, and more only cost time.
MIN_SAMPLES, MAX_SAMPLES = 16, 256


@click.command()
@click.argument("model", type=PATH)
@click.option(
    "--inputs", type=PATH, required=True, help="A .npy, .npz or .json file, or a folder of images."
)
@plugin_option
def baseline(model: Path, inputs: Path) -> None:
    """Record in an ONNX file what is ordinary, to measure drift."""
    import numpy as np
    import onnx_ir as ir

    from symserve.converter.samples import read_samples
    from symserve.runtime.monitoring.drift import baseline_of
    from symserve.runtime.monitoring.probe import Probe
    from symserve.runtime.monitoring.tapping import Twin
    from symserve.runtime.session import Session

    if model.suffix.lower() != ".onnx":
        raise ModelError(f"{model}: a baseline is kept in an .onnx file; run `symserve convert`")
    session = Session(model)
    samples, _ = read_samples(ir.from_proto(session.graph()), inputs)
    if len(samples) < MIN_SAMPLES:
        raise InputError(f"{inputs} holds {len(samples)} samples; a baseline needs {MIN_SAMPLES}")
    chosen = np.random.default_rng(0).permutation(len(samples))[:MAX_SAMPLES]
    probe = Probe(model.name, session, Twin(session), None, sys.maxsize)
    statistics = []
    with progress(model.name) as step:
        for done, index in enumerate(chosen):
            step(f"sample {done + 1} of {len(chosen)}")
            reading = probe.read(samples[index], session.run(samples[index]))
            if reading.faulty is not None:
                raise InputError(f"{inputs}: a sample brings NaN or infinity in {reading.faulty!r}")
            statistics.append(reading.statistics)
    recorded = baseline_of(statistics)
    _store(model, recorded)
    click.echo(f"Recorded {len(recorded)} tensors over {len(chosen)} samples in {printable(model)}")


def _store(path: Path, recorded: dict[str, dict[str, tuple[float, float]]]) -> None:
    import onnx
    from msgspec.structs import replace

    from symserve.cli.files import replacing
    from symserve.metadata import Metadata

    model = onnx.load(path, format="protobuf", load_external_data=False)
    properties = {entry.key: entry.value for entry in model.metadata_props}
    properties |= replace(Metadata.read(properties), baseline=recorded).properties()
    onnx.helper.set_model_props(model, properties)
    with replacing(path) as draft:
        draft.write_bytes(model.SerializeToString())
        shutil.copymode(path, draft)
