"""The command that starts an interpreter. Calls share one for as long as this stays the same."""

from __future__ import annotations

import itertools
import os
import site
import sys
import sysconfig
import uuid

VERSION = "{}.{}".format(*sys.version_info)

# Any Python can read this, and so say that it is the wrong one. `-` stands for its own folders.
BOOT = (
    "import sys; v='%d.%d'%sys.version_info[:2]; "
    "v==sys.argv[1] or sys.exit('the node has Python '+v+', and the call needs '+sys.argv[1]); "
    "a=sys.argv[3:]; i=a.index('-'); sys.path[:]=a[:i]+sys.path[1:]+a[i+1:]; "
    "from coaster._interpreter import main; main()"
)


def spec_of(name: str) -> object:
    """A module gets a new one whenever it is loaded."""
    return getattr(sys.modules.get(name), "__spec__", None)


class Command:
    def __init__(self, python: str) -> None:
        self._python = python
        library = sysconfig.get_path("stdlib")
        zipped = os.path.join(os.path.dirname(library), "python{}{}.zip".format(*sys.version_info))
        self._installed = (library, zipped, site.getusersitepackages(), *site.getsitepackages())
        # No call may meet a module from before a reload, or one that another client has loaded.
        self._edition = uuid.uuid4().hex[:12]
        self._specs: dict[str, object] = {}
        self._modules_seen = 0
        self._path: list[str] | None = None
        self._folders: list[str] = []

    def words(self) -> list[str]:
        self._notice_reloads()
        if sys.path != self._path:
            path = list(sys.path)
            self._folders, self._path = self._for_the_node(list(map(os.fspath, path))), path
        return [self._python, "-u", "-c", BOOT, VERSION, self._edition, *self._folders]

    def _for_the_node(self, folders: list[str]) -> list[str]:
        """In our order, so that a name means the same module there."""
        marked = ["-" if path.startswith(self._installed) else path for path in folders]
        runs = [path for path, _ in itertools.groupby(marked)]
        if runs.count("-") > 1 and self._python == sys.executable:
            return [*folders, "-"]
        return list(dict.fromkeys([*runs, "-"]))

    def _notice_reloads(self) -> None:
        if any(spec_of(name) is not spec for name, spec in self._specs.items()):
            self._edition = uuid.uuid4().hex[:12]
        elif len(sys.modules) == self._modules_seen:
            return
        specs = {name: spec_of(name) for name in list(sys.modules)}
        self._modules_seen = len(specs)
        self._specs = {name: spec for name, spec in specs.items() if self._is_users(spec)}

    def _is_users(self, spec: object) -> bool:
        origin = getattr(spec, "origin", None)
        is_file = isinstance(origin, str) and os.sep in origin
        return is_file and not str(origin).startswith(self._installed)
