"""Recognise Multi Model Server's stock vision handler in an archive, without running it.

Archives carry their own copy, which people edit and leave under the same name. So each file that
takes part must be the same code as a version that the server's makers published.
"""

import ast
import hashlib
import warnings
from collections.abc import Mapping
from pathlib import PurePosixPath

from symserve.converter.archives import File, Files

_MAX_SOURCE_BYTES = 32 << 10
_INSTALLED_HANDLER = "mms.model_service.mxnet_vision_service"

#: The files that examples/model_service_template/mxnet_vision_service.py imports.
_TEMPLATE_IMPORTS = {
    "model_handler.py": {
        "a4643ed486dab77a",
        "079ad2df954b850a",
        "bc0ec79652997072",
        "c3190998b1a998be",
        "5a5d3c6a45bde685",
    },
    "mxnet_model_service.py": {"c80c0d8e1bfd9e8c"},
    "mxnet_utils/__init__.py": {"ad2e13b69c4fc1fd"},
    "mxnet_utils/image.py": {"d959cca6aca40895"},
    "mxnet_utils/ndarray.py": {"a2c053ea767f12d4"},
}
#: By the fingerprint of a stock handler's file, those of the files that must lie beside it.
STOCK_HANDLERS: dict[str, Mapping[str, set[str]]] = {
    "b63fcb6952f6e752": _TEMPLATE_IMPORTS,
    "78b06da672f4391e": _TEMPLATE_IMPORTS,
    # mms/model_service/mxnet_vision_service.py, of .model archives, imports the server itself.
    "2075d71b61f1a1a7": {},
}


def is_stock_vision_handler(files: Files, root: PurePosixPath, handler: str) -> bool:
    """`handler` is as a manifest gives it: a module or its file, and perhaps `:function`."""
    module, _, function = handler.partition(":")
    name = PurePosixPath(module).name.removesuffix(".py")
    if function not in ("", "handle"):
        return False
    imports = STOCK_HANDLERS.get(fingerprint(files.get(root / f"{name}.py")))
    if imports is None:
        return name == _INSTALLED_HANDLER
    return all(fingerprint(files.get(root / path)) in known for path, known in imports.items())


def fingerprint(file: File | None) -> str:
    """A digest of the code, whatever its comments, docstrings, spacing and line endings."""
    if file is None or file.size > _MAX_SOURCE_BYTES:
        return ""
    with file.reading() as stream, warnings.catch_warnings(action="ignore"):
        try:
            outline = _outline(ast.parse(stream.read()))
        except (MemoryError, RecursionError, SyntaxError, ValueError):
            return ""
    return hashlib.sha256(outline.encode()).hexdigest()[:16]


def _outline(node: object) -> str:
    """Unlike `ast.dump`, it is the same under each Python, as it leaves out empty fields."""
    match node:
        case ast.Expr(value=ast.Constant()) | None:
            return ""
        case ast.AST():
            fields = ((name, _outline(value)) for name, value in ast.iter_fields(node))
            return f"{type(node).__name__}({''.join(f'{n}={v};' for n, v in fields if v)})"
        case list():
            return "".join(map(_outline, node))
    return ascii(node)
