"""Rewrites the table of flags in a Markdown file, from the declarations in runtime/settings.py."""

import re
import sys
from pathlib import Path

from tectum.runtime.flag_types import choices_of, metavar_of
from tectum.runtime.settings import FLAGS, Flag, Role

HEAD = "| Flag | Services | Default | Meaning |\n| --- | --- | --- | --- |\n"


def row(flag: Flag) -> str:
    choices = choices_of(flag.type)
    usage = f"{flag.option} {'CHOICE' if choices else metavar_of(flag.type)}"
    if flag.takes_several:
        usage += " ..."
    names = [str(role.name).lower() for role in flag.roles]
    services = "all" if len(names) == len(Role) else ", ".join(names)
    # A default that depends on the model or the machine is described at the end of the help.
    help, _, described = flag.help.partition(" (default: ")
    default = f"`{flag.default_text}`" if flag.default_text else described.removesuffix(")")
    meaning = f"{help[0].upper()}{help[1:]}."
    if choices:
        meaning += " Choices: " + ", ".join(f"`{choice}`" for choice in choices) + "."
    return f"| `{usage}` | {services} | {default} | {meaning} |\n"


if __name__ == "__main__":
    page = Path(sys.argv[1])
    before, after = re.split(re.escape(HEAD) + r"(?:\|.*\n)*", page.read_text())
    page.write_text(before + HEAD + "".join(row(flag) for flag in FLAGS.values()) + after)
