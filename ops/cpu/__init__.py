"""What the CPU provider speeds up by itself: regions of convolutions, and elementwise chains."""

from functools import partial

from symserve.ops.cpu.selectors import Chains, Convolutions
from symserve.ops.graph import Group
from symserve.ops.program import Planner
from symserve.ops.selector import Claimant


def _compile(group: Group, *, channels_last: bool) -> Planner:
    from symserve.ops.cpu.network import Network  # these load LLVM
    from symserve.ops.cpu.schedule import NetworkPlanner

    return NetworkPlanner(Network(group, channels_last=channels_last))


ACCELERATORS = [
    Claimant("convolutions", Convolutions, partial(_compile, channels_last=True)),
    Claimant("elementwise", Chains, partial(_compile, channels_last=False)),
]
