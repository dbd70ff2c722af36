import zipfile

import pytest

from symserve.converter import handlers
from symserve.converter.archives import File
from tests.recorder.multi_model_server import RECORDING

#: They stand in for the stock handler's files, which are not ours to keep.
STAND_INS = {
    "mxnet_vision_service.py": "def handle(x):\n    if x:\n        x = fit(x, 2)\n    return x\n",
    "mxnet_utils/image.py": "FLAG = 1\n",
}


@pytest.fixture(scope="module")
def stock_folder(tmp_path_factory):
    """The recorded model as an unpacked archive, whose handler counts as the stock one."""
    folder = tmp_path_factory.mktemp("stock")
    with zipfile.ZipFile(RECORDING) as recording:
        recording.extractall(folder)
    (folder / "mxnet_utils").mkdir()
    for name, code in STAND_INS.items():
        (folder / name).write_text(code)
    entry, imported = (handlers.fingerprint(File.on_disk(folder / name)) for name in STAND_INS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(handlers.STOCK_HANDLERS, entry, {"mxnet_utils/image.py": {imported}})
        yield folder
