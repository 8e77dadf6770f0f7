"""A gateway with no garbage collector, whose metrics count the clients' files that it refers to."""

import gc

from tectum.gateway.media.items import FetchedMedia
from tectum.gateway.metrics import GatewayMetrics
from tectum.gateway.request import MediaPart


def count_files():
    holders = (held for held in gc.get_objects() if type(held) in (FetchedMedia, MediaPart))
    return len({id(holder.source) for holder in holders if holder.source})


def patch(init=GatewayMetrics.__init__):
    def with_count(self, metrics):
        init(self, metrics)
        metrics.gauge("files_held", "For tests.", count_files)

    GatewayMetrics.__init__ = with_count
    gc.disable()
