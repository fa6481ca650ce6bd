"""Usage: python docs/build_reference.py FOLDER. Writes the API reference there, as HTML."""

import sys
from pathlib import Path

import pdoc
from pdoc.doc import Module

from runtime import adapters

# pdoc reads a module's dict, where an adapter appears only once it has been asked for.
for name in adapters.__all__:
    getattr(adapters, name)

MODULES = ["runtime", "runtime.adapters", "runtime.model", "runtime.server", "runtime.testing"]
# pdoc cannot tell where a type alias was defined, and so misses the docstring of an imported one.
ALIASES = [
    ("runtime", "Event", "runtime.values.events"),
    ("runtime", "SessionEvent", "runtime.values.feeds"),
    ("runtime", "Observer", "runtime.values.observing"),
    ("runtime.server", "Observer", "runtime.values.observing"),
]


def build(folder: Path) -> None:
    for module, name, home in ALIASES:
        docstring = Module.from_name(home).members[name].docstring
        Module.from_name(module).members[name].docstring = docstring
    pdoc.render.configure(docformat="google", show_source=False)
    pdoc.pdoc(*MODULES, output_directory=folder)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    build(Path(sys.argv[1]))
