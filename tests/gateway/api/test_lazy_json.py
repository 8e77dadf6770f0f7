import json

from tectum.gateway.api.http.lazy_json import LazyArray, array_of, encode_in_pieces


def test_the_pieces_are_the_json_of_the_whole_and_are_built_only_as_they_are_taken():
    built = []

    def entry(number):
        built.append(number)
        return {"é": [number, None]}

    choices = ({"index": n, "rows": [array_of(entry, range(n), 4)]} for n in (0, 3, 4, 9))
    text, most_at_once = "", 0
    for piece in encode_in_pieces({"a": 1, "choices": LazyArray(choices, 1)}, json.JSONEncoder()):
        text += piece
        most_at_once = max(most_at_once, len(built))
        built.clear()
    assert most_at_once == 4
    assert json.loads(text) == {
        "a": 1,
        "choices": [{"index": n, "rows": [[*map(entry, range(n))]]} for n in (0, 3, 4, 9)],
    }
