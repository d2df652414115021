"""What programs may rely on is what the reference shows. A line of public_api.txt makes each change visible.

`python -m tests.test_public_api` writes that file again.
"""

import pytest

from tests.support import ROOT, optional
from tools import reference

PINNED = ROOT / "tests/public_api.txt"
NEEDS = {"fbmodel.torch": "torch", "fbmodel.transformers": "transformers", "fbmodel.vision": "PIL"}


def surface(section):
    if section == "commands":
        return [
            f"$ fbmodel {context.info_name} {' '.join(parameter.opts + parameter.secondary_opts)}"
            for context in reference.commands()
            for parameter in context.command.params
        ]
    optional(NEEDS.get(section, section))
    entries = [part for entry in reference.entries(section) for part in (entry, *entry.members)]
    return sorted(entry.name + entry.signature for entry in entries)


@pytest.mark.parametrize("section", [*reference.MODULES, "commands"])
def test_the_public_surface_is_the_pinned_one(section):
    pinned = PINNED.read_text().splitlines()
    start = pinned.index(f"# {section}") + 1
    assert surface(section) == pinned[start : pinned.index("", start)]


@pytest.mark.parametrize("module", reference.MODULES)
def test_every_public_name_is_documented(module):
    optional(NEEDS.get(module, module))
    assert list(reference.undocumented(module)) == []


def test_every_option_has_help():
    options = [p for c in reference.commands() for p in c.command.params if p.param_type_name == "option"]
    assert [option.opts for option in options if not option.help] == []


def test_the_reference_shows_the_servers_defaults():
    [serve] = (context for context in reference.commands() if context.info_name == "serve")
    assert "[default: 64MiB]" in " ".join(serve.get_help().split())


@pytest.mark.heavy
def test_the_reference_is_up_to_date():
    for package in NEEDS.values():
        optional(package)
    written = {path: path.read_text(encoding="utf-8") for path in reference.FOLDER.iterdir()}
    assert written == reference.pages(), "run python -m tools.reference"


if __name__ == "__main__":
    sections = ["\n".join([f"# {name}", *surface(name), "", ""]) for name in (*reference.MODULES, "commands")]
    PINNED.write_text("".join(sections))
