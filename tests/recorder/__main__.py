"""Record operator cases from Apache MXNet. Needs Python 3.10, mxnet==1.9.1 and numpy==1.23.5.

    python -m tests.recorder                        every family, into tests/recorded
    python -m tests.recorder vision --seed 7 --out /tmp/fresh

Each family becomes one archive, with one folder a case, named `<op>_<k>`:

    model-symbol.json   the graph, as MXNet saves it
    model-0000.params   its weights, if it has any
    case.json           operator, input shapes and dtypes, output names, tolerances
    io.npz              `in:<name>` and `out:<index>`, from a forward pass with is_train=False

Every case runs on MXNet's native and MKL-DNN kernels. It is dropped if they disagree or if its
result is not repeatable. Dropped cases, and those that only one kind of kernel runs, are listed.
"""

import argparse
import pickle
import re
import sys
from importlib import import_module
from pathlib import Path

from tests.recorder.draw import CASES
from tests.recorder.record import record_family, record_isolated

HERE = Path(__file__).parent
FAMILIES = sorted(path.stem for path in HERE.glob("families/*.py"))


def draw(family):
    CASES.clear()
    import_module(f"tests.recorder.families.{family}")
    return list(CASES)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("families", nargs="*", default=FAMILIES, help=", ".join(FAMILIES))
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--out", type=Path, default=HERE.parent / "recorded")
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="record only the cases whose name matches"
    )
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    for family in args.families:
        names = [name for name in draw(family) if re.search(args.only, name)]
        if args.worker:
            results = {name: record_isolated(name, args.seed) for name in sys.stdin.read().split()}
            args.out.write_bytes(pickle.dumps(results))
        elif names:
            args.out.mkdir(parents=True, exist_ok=True)
            record_family(family, names, args.seed, args.out / f"{family}.zip")


main()
