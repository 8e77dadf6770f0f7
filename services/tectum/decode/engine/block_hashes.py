"""Names for KV blocks. Two blocks share a name only if they would hold the same keys and values."""

from bisect import bisect_right

from tectum.protocol.digest import digest
from tectum.protocol.plan import Plan, Unit


def root_hash(plan: Plan) -> bytes:
    """The parent of a first block: what all of the prompt's rows depend on."""
    cross = (b"%d %d %d %b" % (s.start, s.end, s.keys, s.unit.key) for s in plan.cross_spans)
    return digest(plan.adapter.encode(), plan.cache_salt, *cross)


def block_hash(parent: bytes, token_ids: bytes, positions: bytes, plan: Plan, rows: range) -> bytes:
    fields = [parent, token_ids, positions]
    index = bisect_right(plan.spans, rows.start, key=lambda span: span.end)
    while index < len(plan.spans) and plan.spans[index].start < rows.stop:
        span = plan.spans[index]
        fields += [span.unit.key, span.start.to_bytes(4)]
        index += 1
    return digest(*fields)


def cross_page_hash(plan: Plan, unit: Unit, page: int) -> bytes:
    """Cross keys depend on no text, so any prompt with the unit may use the page."""
    return digest(b"cross", plan.adapter.encode(), unit.key, page.to_bytes(4))
