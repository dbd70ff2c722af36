"""The models that a server holds, by name."""

import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from symserve.errors import ModelError
from symserve.runtime.batching import Batcher
from symserve.runtime.rows import examine
from symserve.runtime.session import Session

log = logging.getLogger("symserve")

_SUFFIX = re.compile(
    r"([-_.]symbol\.json|(-\d+)?\.params|\.(onnx|json|mar|model|zip|tar\.gz|tgz|tar))$",
    re.IGNORECASE,
)


def model_name(path: Path) -> str:
    """`mlp` for mlp.onnx, mlp-symbol.json, mlp.mar, or a folder of that name."""
    name = path.absolute().name if path.name not in ("", "..") else path.resolve().name
    return name if path.is_dir() else _SUFFIX.sub("", name) or name


def load_models(paths: Sequence[Path], load: Callable[[Path], Session]) -> dict[str, Batcher]:
    """`load` opens one path; it is the caller's, because only the caller knows the converter."""
    named: dict[str, Path] = {}
    for path in paths:
        if (other := named.setdefault(model_name(path), path)) != path:
            raise ModelError(f"{other} and {path} would both be served as {model_name(path)!r}")
    models = {}
    for name, path in named.items():
        session = load(path)
        if session.other_outputs:
            log.warning(
                "%r: only tensors are served, which leaves out %s (scikit-learn models: export "
                "with zipmap=False)",
                name,
                session.other_outputs,
            )
        models[name] = Batcher(session, examine(session))
    return models
