"""Cross-attention keeps each unit's keys and values, which any prompt with that unit may reuse.

They depend on no text, so a request has one table for each unit, and its sequences all read them.
The units are written whole and in order, before the prompt's first row.
"""

from tectum.decode.engine.block_pool import BlockPool
from tectum.decode.engine.request import CrossTable, Request


class CrossAttentionGroup:
    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool

    def blocks_to_catch_up(self, request: Request) -> int:
        return sum(table.num_blocks - len(table.blocks) for table in request.cross_tables)

    def prepare_write(self, table: CrossTable) -> None:
        table.blocks += [self._pool.allocate() for _ in range(table.num_blocks)]

    def commit(self, request: Request, table: CrossTable) -> None:
        self._pool.cache(table.content_hash, tuple(table.blocks))
        request.num_cross_computed += 1

    def reuse(self, request: Request) -> None:
        """Skip the request's next units for as long as the cache has them."""
        while (table := request.next_cross) and (cached := self._pool.find(table.content_hash)):
            table.blocks += map(self._pool.share, cached)
            request.num_cross_computed += 1
