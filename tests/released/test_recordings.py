from tests.released.recordings import RELEASES, lost
from tests.support.released import RELEASED


def test_the_last_release_is_recorded():
    assert RELEASED in [folder.name for folder in RELEASES], "run make record-release"


def test_what_is_only_added_is_no_loss():
    assert lost({"a": {"b": [1]}}, {"a": {"b": [2, 1], "c": 3}, "d": 4}) == []


def test_each_removal_and_change_is_named():
    assert lost({"a": {"b": [1, 2], "c": 3}, "d": 4}, {"a": {"b": [1], "c": 5}}) == [
        "a: b: 2 is gone",
        "a: c: 3 is now 5",
        "d is gone",
    ]
