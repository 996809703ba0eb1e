"""Steps of an allreduce and a ring exchange, every byte checked. The argument says how many."""

import sys
from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
steps = int(sys.argv[1])
left, right = (world.rank - 1) % world.size, (world.rank + 1) % world.size

for step in range(steps):
    count = 4 ** (step % 9)
    sums = array("q", [world.rank + step] * count)
    world.Allreduce(MPI.IN_PLACE, sums)
    assert sums == array("q", [sum(range(world.size)) + step * world.size] * count)
    arrived = world.sendrecv(bytes([world.rank, step % 256]) * count, right, source=left)
    assert arrived == bytes([left, step % 256]) * count
sys.stdout.write(f"rank {world.rank} on {MPI.Get_processor_name()}: {steps} steps right\n")
