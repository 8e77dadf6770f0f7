import pydantic
import pytest

from tectum.client.closed_schemas import closed, schema_of

ITEM = {"type": "object", "properties": {"name": {"type": "string"}}}
SHUT = {"additionalProperties": False}


def test_objects_are_closed_at_every_depth_and_the_given_schema_is_unchanged():
    given = {"properties": {"lines": {"items": dict(ITEM)}}, "required": ["lines"], "$comment": "?"}
    assert closed(given) == given | SHUT | {"properties": {"lines": {"items": ITEM | SHUT}}}
    assert given["properties"]["lines"]["items"] == ITEM


@pytest.mark.parametrize(
    "more",
    [
        {"additionalProperties": True},
        {"required": ["other"]},
        {"required": [{}]},
        {"minProperties": 2},
        {"allOf": [{"required": ["other"]}]},
        {"properties": {}},
    ],
)
def test_an_object_that_may_need_other_properties_stays_open(more):
    assert closed(ITEM | more) == ITEM | more


def test_a_classs_parts_are_closed_unless_they_take_extras():
    class Line(pydantic.BaseModel):
        name: str

    class Notes(pydantic.BaseModel, extra="allow"):
        author: str

    class Invoice(pydantic.BaseModel):
        lines: list[Line]
        notes: Notes | None

    schema = schema_of(Invoice)
    objects = [schema, schema["$defs"]["Line"], schema["$defs"]["Notes"]]
    assert [one["additionalProperties"] for one in objects] == [False, False, True]
