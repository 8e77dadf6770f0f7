import tempfile

import numpy as np

from tectum.gateway.media.pixel_store import PixelStore, SpillFile
from tectum.protocol.plan import Pixels


def pixels(value, width=10):
    return Pixels(np.full((1, 1, width, 3), value, np.uint8), layout=(value,))


def test_the_ring_gives_back_what_it_has_and_forgets_what_it_overwrites():
    spill, widths = SpillFile(capacity=200), np.random.default_rng(0).integers(1, 20, 200)
    for newest, width in enumerate(widths):
        spill.put(bytes([newest]), pixels(newest, width))
        kept = {n: found for n in range(newest + 1) if (found := spill.get(bytes([n])))}
        assert kept.keys() >= {newest, max(0, newest - 1)}
        for number, found in kept.items():
            assert found.layout == (number,)
            assert np.array_equal(found.rgb, pixels(number, widths[number]).rgb)


def test_only_what_no_encoder_has_asked_for_is_spilled():
    store = PixelStore(memory_bytes=60, spill_bytes=1000)
    store.put(b"sent", pixels(1))
    store.get(b"sent")
    for name in (b"unsent", b"newer", b"newest"):
        store.put(name, pixels(2))
    assert [bool(store.spill.get(name)) for name in (b"sent", b"unsent")] == [False, True]


def test_a_folder_that_cannot_be_written_costs_one_warning(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    spill = SpillFile(capacity=1000)
    for name in (b"a", b"b"):
        spill.put(name, pixels(1))
    assert (spill.get(b"a"), caplog.text.count("TMPDIR")) == (None, 1)
