"""The public Python names and their signatures, and the protos that `tectum.v1` was made from.

As a script, it prints those of the Python that runs it.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import pkgutil
import typing

from google.protobuf.descriptor_pb2 import FieldDescriptorProto

import tectum
import tectum.client
import tectum.v1
import tectum_kernels

_PROTOCOL_METHODS = {"__init__", "__len__", "__enter__", "__exit__", "__aenter__", "__aexit__"}


def names():
    exported = {
        tectum: tectum.client.__all__,
        tectum.client: tectum.client.__all__,
        tectum_kernels: tectum_kernels.__all__,
    }
    for module in _generated_modules():
        exported[module] = [name for name in vars(module) if _is_generated(module, name)]
    described = {}
    for module, public in exported.items():
        for name in public:
            if hasattr(module, name):
                described |= _describe(f"{module.__name__}.{name}", getattr(module, name))
    return described


def _generated_modules():
    found = pkgutil.iter_modules(tectum.v1.__path__, "tectum.v1.")
    return [importlib.import_module(module.name) for module in found]


def _is_generated(module, name):
    """Whether the name comes from a proto file, and not from the generator's own needs."""
    if module.__name__.endswith("_grpc"):
        return getattr(vars(module)[name], "__module__", None) == module.__name__
    return not name.startswith("_") and not inspect.ismodule(vars(module)[name])


def _describe(name, value):
    if inspect.isroutine(value):
        return {name: _signature(value)}
    if isinstance(value, int | str | tuple):
        return {name: {"value": repr(value)}}
    if not inspect.isclass(value) or hasattr(value, "DESCRIPTOR"):  # `protos` describes messages.
        return {name: {}}

    public = {*tectum.client.__all__, *tectum_kernels.__all__, "Exception", "Enum"}
    facts = {"bases": [base.__name__ for base in value.__mro__[1:] if base.__name__ in public]}
    fields = []
    if dataclasses.is_dataclass(value):
        facts["fields"] = fields = [field.name for field in dataclasses.fields(value)]
        if not value.__dataclass_params__.frozen:
            facts["mutable"] = True
    described = {name: facts}
    own_classes = [base for base in value.__mro__ if base.__module__.startswith("tectum")]
    for member in sorted({member for base in own_classes for member in vars(base)}):
        is_public = member in _PROTOCOL_METHODS or not member.startswith("_")
        if is_public and member not in fields:
            described |= _describe(f"{name}.{member}", getattr(value, member))
    return described


def _signature(function):
    """Says what a caller relies on, in a way that an added optional parameter only adds to."""
    facts = {"positional": {}, "keywords": [], "defaults": {}, "required": []}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_POSITIONAL:
            facts["takes_any_positional"] = True
        elif parameter.kind is parameter.VAR_KEYWORD:
            if typing.get_origin(parameter.annotation) is typing.Unpack:
                (options,) = typing.get_args(parameter.annotation)
                facts["keywords"] += list(options.__annotations__)
            else:
                facts["takes_any_keyword"] = True
        else:
            if parameter.kind is not parameter.KEYWORD_ONLY:
                facts["positional"][parameter.name] = position
            if parameter.kind is not parameter.POSITIONAL_ONLY:
                facts["keywords"].append(parameter.name)
            if parameter.default is parameter.empty:
                facts["required"].append(parameter.name)
            else:
                facts["defaults"][parameter.name] = _spelled(parameter.default)
    facts["is_coroutine"] = inspect.iscoroutinefunction(function)
    return facts


def _spelled(default):
    """An enum's automatic numbers shift when a member is added, so only its name counts."""
    return str(default) if isinstance(default, enum.Enum) else repr(default)


def protos():
    described = {}
    for module in _generated_modules():
        if module.__name__.endswith("_pb2"):
            file = module.DESCRIPTOR
            described |= _types(file.message_types_by_name, file.enum_types_by_name)
            for service in file.services_by_name.values():
                for method in service.methods:
                    described[f"/{service.full_name}/{method.name}"] = {
                        "takes": method.input_type.full_name,
                        "returns": method.output_type.full_name,
                        "client_streaming": method.client_streaming,
                        "server_streaming": method.server_streaming,
                    }
    return described


def _types(messages, enums):
    described = {}
    for choices in enums.values():
        described[choices.full_name] = {value.name: value.number for value in choices.values}
    for message in messages.values():
        described[message.full_name] = {field.name: _field(field) for field in message.fields}
        described |= _types(message.nested_types_by_name, message.enum_types_by_name)
    return described


def _field(field):
    named = field.message_type or field.enum_type
    kind = named.full_name if named else FieldDescriptorProto.Type.Name(field.type)
    repeated = "repeated " if field.is_repeated else ""
    oneof = f" in {field.containing_oneof.name}" if field.containing_oneof else ""
    return f"{repeated}{kind} = {field.number}{oneof}"


if __name__ == "__main__":
    print(json.dumps({"names": names(), "protos": protos()}))
