from prometheus_client import generate_latest

from tectum.runtime.metrics import SECONDS, Metrics


def test_a_token_histogram_is_scraped_as_prometheuss_own_is():
    ours, theirs = Metrics(), Metrics()
    fast, usual = ours.token_histogram("a", "A.", SECONDS), theirs.histogram("a", "A.", SECONDS)
    for value in (0, 0.25, 0.375, 1, 1000):
        fast.observe(value, times=2)
        usual.observe(value)
        usual.observe(value)
    assert generate_latest(ours.registry) == generate_latest(theirs.registry)
