"""What the CPU provider speeds up by itself: regions of convolutions, and elementwise chains."""

from symserve.ops.selector import Claimant

ACCELERATORS: list[Claimant] = []
