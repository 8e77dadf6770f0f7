"""Which Kubernetes objects each of the chart's values reaches.

Each free value is set to a marker that is found nowhere else, so that one rendering shows where
all of them go. A switch, which is a boolean or an enum, is changed alone.
"""

import itertools
import json
import re

from tests.support.tools import run

_COMPONENTS = ("gateway", "encoder", "decode", "colocated")
# The switches that decide which values are read at all.
_LAYOUTS = [
    {"mode": mode} | {f"{component}.autoscaling.kind": kind for component in _COMPONENTS}
    for mode, kind in itertools.product(["separate", "colocated"], ["none", "hpa", "keda"])
]


def render(chart, values, *files):
    """Each object's text, by its kind and name. `values` has dotted keys."""
    nested = {}
    for key, value in values.items():
        *parents, last = key.split(".")
        table = nested
        for parent in parents:
            table = table.setdefault(parent, {})
        table[last] = value
    flags = [f"--values={file}" for file in [*files, "-"]]
    objects = {}
    for text in run("helm", "template", "r", chart, *flags, input=json.dumps(nested)).split(
        "---\n"
    ):
        if found := re.search(r"^kind: (\w+)$.*?^  name: (\S+)$", text, re.M | re.S):
            objects[f"{found[1]}/{found[2]}"] = text.strip()
    return objects


def reached(chart, values, layout):
    """The objects in which each marker appears."""
    objects = render(chart, values | layout)
    found = {}
    for key, value in values.items():
        if marker := re.search(r"7\d{4}", json.dumps(value)):
            found[key] = [name for name, text in objects.items() if marker[0] in text]
    return {key: names for key, names in found.items() if names}


def changed(before, after):
    return sorted(name for name in before | after if before.get(name) != after.get(name))


def survey(chart):
    schemas = dict(_leaves(json.loads((chart / "values.schema.json").read_text())))
    del schemas["global"]  # Helm's own.
    values, choices = {}, {}
    for number, (key, schema) in enumerate(schemas.items(), start=70001):
        if "enum" in schema:
            choices[key] = schema["enum"]
        elif schema["type"] == "boolean":
            choices[key] = [False, True]
            values[key] = key != "model.textOnly"  # The only one that takes objects away.
        else:
            values[key] = _marker(schema, number)

    layouts = [{"layout": layout, "reached": reached(chart, values, layout)} for layout in _LAYOUTS]
    switches = []
    for key, options in choices.items():
        layout = {"mode": "colocated"} if key.startswith("colocated.") else {}
        before = render(chart, values | layout)
        for option in options:
            objects = changed(before, render(chart, values | layout | {key: option}))
            if objects:
                switches.append({"layout": layout, "set": {key: option}, "changes": objects})

    seen = {key for entry in layouts for key in entry["reached"]}
    seen |= {key for switch in switches for key in switch["set"]}
    assert seen == schemas.keys(), f"no effect was found for {schemas.keys() - seen}"
    return {"values": values, "layouts": layouts, "switches": switches}


def _leaves(schema, prefix=""):
    for name, child in schema["properties"].items():
        if "properties" in child:
            yield from _leaves(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def _marker(schema, number):
    if "integer" in schema["type"]:
        return number
    if schema["type"] == "array":
        return [_marker(schema["items"], number)]
    text = f"marker-{number}"
    return {"name": text} if schema["type"] == "object" else text
