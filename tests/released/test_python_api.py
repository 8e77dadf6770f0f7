"""Code that was written against a release's Python names or protos still works."""

from tests.released.recordings import each_release, lost, read
from tests.released.surface import python_api


@each_release
def test_each_name_keeps_its_signature(release):
    recorded, today = read(release / "python_names.json"), python_api.names()
    problems = []
    for name, facts in recorded.items():
        # Unlike the other lists, this one may shrink and must not grow.
        was_required = facts.pop("required", [])
        for parameter in today.get(name, {}).get("required", []):
            if parameter not in was_required:
                problems.append(f"{name} now requires {parameter}")
    assert problems + lost(recorded, today) == []


@each_release
def test_each_grpc_method_field_and_enum_value_is_unchanged(release):
    assert lost(read(release / "protos.json"), python_api.protos()) == []
