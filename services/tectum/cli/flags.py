"""Settings from the command line and the environment, and back to a command line."""

import argparse
import json
from collections.abc import Iterable, Mapping

from tectum.runtime.errors import StartupError
from tectum.runtime.flag_types import format_bytes
from tectum.runtime.settings import FLAGS, Role, Settings


def option(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return f"TECTUM_{name.upper()}"


def flags_of(role: Role) -> list[str]:
    return [name for name, flag in FLAGS.items() if role in flag.roles]


def add_flags(parser: argparse.ArgumentParser, names: Iterable[str], *, lists: bool = True) -> None:
    defaults = vars(Settings())
    for name in names:
        flag, default = FLAGS[name], defaults[name]
        if flag.metavar == "BYTES" and default:
            default = format_bytes(default)
        several = flag.takes_several and lists
        parser.add_argument(
            option(name),
            action="extend" if several else "append" if flag.repeatable else "store",
            nargs="+" if several else None,
            metavar=flag.metavar,
            help=flag.help + ("" if default in (None, ()) else f" (default: {default})"),
        )


def read_settings(arguments: argparse.Namespace, environment: Mapping[str, str]) -> Settings:
    """A flag wins over its variable. A repeatable flag's variable is separated by commas."""
    given = vars(arguments)
    model = given.get("model") or given.get("--model")
    values = {"model": model} if model else {}
    for name in FLAGS.keys() & given.keys():
        flag, source, texts = FLAGS[name], option(name), given[name]
        if texts is None:
            # Ignoring vLLM's name for the key would leave the server open.
            alias = environment.get("VLLM_API_KEY") if name == "api_key" else None
            if not (texts := environment.get(variable(name)) or alias):
                continue
            source, texts = variable(name), texts.split(",") if flag.repeatable else texts
        parsed = []
        for text in texts if flag.repeatable else [texts]:
            try:
                parsed.append(flag.parse(text.strip()))
            except ValueError as error:
                shown = "not valid" if flag.secret else repr(text)
                raise StartupError(f"{source} is {shown}: {error}") from None
        values[name] = tuple(parsed) if flag.repeatable else parsed[0]
    return Settings(**values)


def secret_variables(settings: Settings) -> dict[str, str]:
    """What `command_line` leaves out, because any user can read a command line."""
    return {variable(n): ",".join(vars(settings)[n]) for n, flag in FLAGS.items() if flag.secret}


def command_line(settings: Settings, role: Role) -> list[str]:
    """The arguments that give a service these settings."""
    arguments = []
    for name in (name for name in flags_of(role) if not FLAGS[name].secret):
        value = vars(settings)[name]
        for item in value if FLAGS[name].repeatable else [value]:
            if item is not None:
                text = json.dumps(item) if isinstance(item, dict) else item
                arguments.append(f"{option(name)}={text}")
    return [*arguments, "--", settings.model]
