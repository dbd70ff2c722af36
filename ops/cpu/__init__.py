"""The standard operators that the CPU provider runs faster than onnxruntime does.

`selectors.py` chooses them. The rest loads LLVM, and is imported once there is a group to compile.
"""

from functools import partial

from symserve.ops.cpu.selectors import Chains, Convolutions, Detection, VanishingPools
from symserve.ops.graph import Group
from symserve.ops.program import Planner
from symserve.ops.selector import Claimant


def _network(group: Group, *, channels_last: bool) -> Planner:
    from symserve.ops.cpu.network import Network
    from symserve.ops.cpu.schedule import NetworkPlanner

    return NetworkPlanner(Network(group, channels_last=channels_last))


def _detection(group: Group) -> Planner:
    from symserve.ops.cpu.roi_align import RoiAlign
    from symserve.ops.cpu.suppression import Suppression

    return RoiAlign(group) if group.nodes[0].op_type == "RoiAlign" else Suppression(group)


ACCELERATORS = [
    Claimant("convolutions", Convolutions, partial(_network, channels_last=True)),
    Claimant("elementwise", Chains, partial(_network, channels_last=False), largest_graph=4000),
    Claimant("detection", Detection, _detection),
]
#: Not for speed, and so not switched off with the others.
GUARD = Claimant("pooling", VanishingPools, partial(_network, channels_last=True))
