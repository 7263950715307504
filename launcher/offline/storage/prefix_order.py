"""Order a table's prompts so that those with a shared prefix are adjacent, and long ones come first.

The prompts are the leaves of a radix tree, which is walked depth first. At each branch, the subtree with the longest
prompt goes first. So where nothing is shared, the order is simply longest first.

The tree is built from text, since tokenizing the whole table would delay the start. It is kept in SQLite, and only
one path through it is ever in memory.
"""

import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count, pairwise

from gpuplan.job.decoding.answer_format import shared_length
from gpuplan.job.spec.task import Task

BLOCK_BYTES = 64  # about 16 tokens; a shorter shared prefix is not worth a change of order
_HASH_BYTES = 4  # a collision costs only a cache miss: the engine compares tokens
_ROOT = 0  # other branches have negative ids, and a leaf has its item's


class BlockHasher:
    """Hashes one task's prompts block by block, so that prompts that begin alike have hashes that begin alike.

    The text before the first cell is left out. All of the task's prompts have it, so it stays cached in any order.
    """

    def __init__(self, task: Task) -> None:
        self._templates = task.templates
        self._fixed_length = task.fixed_prefix_length

    def hashes(self, cells: Mapping[str, str], image_digests: Sequence[bytes] = ()) -> bytes:
        """Images count as the first blocks."""
        text = "".join(template.render(cells) for template in self._templates)[self._fixed_length :].encode()
        ends = range(BLOCK_BYTES, len(text) + 1, BLOCK_BYTES)
        blocks = list(image_digests)
        blocks += (text[end - BLOCK_BYTES : end] for end in ends)
        return b"".join(zlib.crc32(block).to_bytes(_HASH_BYTES) for block in blocks)


def write_prefix_order(db: sqlite3.Connection, items: Iterable[tuple[int, bytes]]) -> None:
    """Create the table `prefix_order (position, item)`.

    `items` are pairs of id and block hashes, sorted by the hashes. Ids start at 1, and a longer prompt has a lower one.
    """
    db.execute("CREATE TABLE edges (parent INTEGER, child INTEGER, longest INTEGER)")
    db.execute("BEGIN")
    db.executemany("INSERT INTO edges VALUES (?, ?, ?)", _edges(items))
    db.executescript(
        f"""
        CREATE INDEX children ON edges (parent, longest, child);
        CREATE TABLE prefix_order (position INTEGER PRIMARY KEY, item INTEGER);
        WITH RECURSIVE walk (node, level, longest) AS (
            VALUES ({_ROOT}, 0, 0)
            UNION ALL
            SELECT child, level + 1, edges.longest FROM walk JOIN edges ON parent = node
            ORDER BY 2 DESC, 3 -- the deepest first, which makes the walk depth first
        )
        INSERT INTO prefix_order (item) SELECT node FROM walk WHERE node > 0;
        CREATE INDEX position_of ON prefix_order (item);
        DROP TABLE edges;
        """
    )


@dataclass
class _Branch:
    id: int
    num_blocks: int  # that all the prompts below it share
    longest: int  # the lowest id of an item below it, so far


def _edges(items: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, int, int]]:
    """The tree's edges as (parent, child, the lowest item id below the child), from the leaves up."""
    branch_ids = count(-1, -1)
    path = [_Branch(_ROOT, 0, 0)]  # from the root to the current leaf
    for (id, hashes), (_, next_hashes) in pairwise(chain(items, [(0, b"")])):
        shared_blocks = shared_length([hashes, next_hashes]) // _HASH_BYTES
        child = longest = id
        while True:
            if path[-1].num_blocks < shared_blocks:
                path.append(_Branch(next(branch_ids), shared_blocks, longest))
            parent = path[-1]
            parent.longest = min(parent.longest, longest)
            yield parent.id, child, longest
            if parent.num_blocks == shared_blocks:
                break
            path.pop()  # the next prompt does not belong below it
            child, longest = parent.id, parent.longest
