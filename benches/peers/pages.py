"""Gives every contender new memory at the same price.

A virtual machine's host takes free pages away within seconds, and getting them back costs five
times a read. That would fall on whoever uses most memory or page cache, and on no real machine.
"""

import mmap
import subprocess
import sys

# The hungriest peer uses twice the state, and the page cache takes one more.
STATES = 3


def reclaim(state_bytes: int) -> None:
    """Touches and frees enough pages, in a process whose memory does not count."""
    subprocess.run([sys.executable, "-S", __file__, str(STATES * state_bytes)], check=True)


if __name__ == "__main__":
    size = int(sys.argv[1]) // mmap.PAGESIZE * mmap.PAGESIZE
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)
