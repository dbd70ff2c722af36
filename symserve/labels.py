"""The names of a model's classes."""

import re
from collections.abc import Sequence
from pathlib import Path

from symserve.errors import ModelError

MAX_FILE_BYTES = 256 << 20

_Shapes = Sequence[Sequence[int | str | None] | None]


def read_labels(path: Path) -> tuple[str, ...]:
    """A text file with a name a line, in the order of the scores."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ModelError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        labels = split_labels(path.read_text("utf-8-sig"))
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8 text") from None
    if not labels:
        raise ModelError(f"{path} holds no labels")
    return labels


def split_labels(text: str) -> tuple[str, ...]:
    # A blank line within is a class without a name: dropping it would shift all that follow.
    lines = re.split(r"\r\n?|\n", text.rstrip()) if text.strip() else ()
    return tuple(line.strip() for line in lines)


def check_labels(labels: Sequence[str], output_shapes: _Shapes) -> None:
    if (classes := class_count(output_shapes)) not in (None, len(labels)):
        raise ModelError(f"there are {len(labels)} labels for {classes} scores")


def class_count(output_shapes: _Shapes) -> int | None:
    """Of a model whose only output is a row of scores, perhaps as [N, classes, 1, 1]."""
    match output_shapes:
        case [[_, int(classes), *rest]] if all(size == 1 for size in rest):
            return classes
    return None
