"""Settings from the command line and the environment, and back to a command line."""

import argparse
import functools
import json
import os
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationError

from tectum.runtime.errors import StartupError
from tectum.runtime.flag_types import expectation, metavar_of
from tectum.runtime.settings import DEFAULT_MODEL, FLAGS, Flag, Role, Settings


def flags_of(role: Role) -> list[Flag]:
    return [flag for flag in FLAGS.values() if role in flag.roles]


def add_flags(
    parser: argparse.ArgumentParser, flags: Iterable[Flag], *, lists: bool = True
) -> None:
    """Without `lists`, no flag takes several values, which would swallow a positional argument."""
    for flag in flags:
        how: dict[str, Any] = {}
        if flag.takes_several and lists:
            how = {"action": "extend", "nargs": "+"}
        elif flag.repeatable:
            how = {"action": "append"}
        help = f"{flag.help} (default: {flag.default_text})" if flag.default_text else flag.help
        parser.add_argument(flag.option, metavar=metavar_of(flag.type), help=help, **how)


def read_settings(arguments: argparse.Namespace) -> Settings:
    """A flag wins over its variable. The variables of other commands' flags are not read."""
    given = vars(arguments)
    flags = {flag.variable: flag for flag in FLAGS.values() if flag.name in given}
    typed = {key: given[flag.name] for key, flag in flags.items() if given[flag.name] is not None}
    reader = _reader(tuple(flag.name for flag in flags.values()))
    try:
        values = dict(reader(**typed))
    except ValidationError as error:
        problems: dict[str, str] = {}
        for problem in error.errors():
            variable = str(problem["loc"][0])
            flag = flags[variable]
            text = problem["input"] if flag.repeatable else (os.environ | typed)[variable]
            source = flag.option if variable in typed else variable
            if place := given.get("places", {}).get(flag.name):
                source = f"{place}: {source}"
            shown = "not valid" if flag.secret else repr(text)
            expected = expectation(flag.type, problem["msg"])
            problems.setdefault(variable, f"{source} is {shown}: {expected}")
        raise StartupError("\n".join(problems.values())) from None
    return Settings(given.get("model") or given.get("--model") or DEFAULT_MODEL, **values)


@functools.cache
def _reader(names: tuple[str, ...]) -> Any:
    """A settings class for these flags. A keyword such as TECTUM_PORT overrides that variable."""
    # These are slow to import, and --help does not need them.
    from pydantic import AliasChoices, Field, create_model
    from pydantic_settings import BaseSettings

    fields: dict[str, Any] = {}
    for name in names:
        flag = FLAGS[name]
        # Ignoring vLLM's name for the key would leave the server open.
        variables = [flag.variable, "VLLM_API_KEY"] if name == "api_key" else [flag.variable]
        fields[name] = (
            Annotated[flag.type, BeforeValidator(_items if flag.repeatable else str.strip)],
            Field(flag.default, validation_alias=AliasChoices(*variables), validate_default=False),
        )
    config = {"case_sensitive": True, "env_ignore_empty": True, "enable_decoding": False}
    return create_model("Reader", __base__=BaseSettings, __cls_kwargs__=config, **fields)


def _items(given: str | list[str]) -> list[str]:
    """A repeatable flag gives a list, and its variable is separated by commas."""
    items = given.split(",") if isinstance(given, str) else given
    return [item.strip() for item in items]


def secret_variables(settings: Settings) -> dict[str, str]:
    """What `command_line` leaves out, because any user can read a command line."""
    secrets = [flag for flag in FLAGS.values() if flag.secret]
    return {flag.variable: ",".join(_texts(settings, flag)) for flag in secrets}


def command_line(settings: Settings, role: Role) -> list[str]:
    """The arguments that give a service these settings."""
    public = [flag for flag in flags_of(role) if not flag.secret]
    arguments = [f"{flag.option}={text}" for flag in public for text in _texts(settings, flag)]
    return [*arguments, "--", settings.model]


def _texts(settings: Settings, flag: Flag) -> list[str]:
    value = vars(settings)[flag.name]
    if value is None:
        return []
    if flag.repeatable:
        return list(value)
    return [json.dumps(value) if isinstance(value, dict | list) else str(value)]
