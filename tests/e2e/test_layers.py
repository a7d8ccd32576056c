"""The shape of src/: a folder includes only those below it, and none is crowded."""

import functools
import os
import re
from pathlib import Path

import pytest
from harness import ROOT

SOURCE = ROOT / "src"
TOP_DOWN = (
    "cli server api protocol pack engine plan spec sample chat model kv text store backend format hub base"
)
DEPTH = {folder: depth for depth, folder in enumerate(TOP_DOWN.split())}
# The front ends may use only these, even by way of another header. The program's API is include/ itself.
FRONT_ENDS = {"cli": {"cli", "base"}, "server": {"server", "api", "protocol", "chat", "text", "base"}}
SUFFIXES = (".c", ".h", ".cu", ".cuh", ".def")
MOST_FILES = 20


def sources(root):
    return sorted(path for path in root.rglob("*") if path.suffix in SUFFIXES)


@functools.cache
def includes(root, path):
    """Whatever is in neither place is a public or a system header."""
    names = re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(encoding="utf-8"), re.M)
    places = (Path(os.path.normpath(folder / name)) for name in names for folder in (path.parent, root))
    return {place for place in places if place.is_file()}


def reached(root, path):
    found, queue = set(), [path]
    while queue:
        new = includes(root, queue.pop()) - found
        found |= new
        queue += new
    return found


def violations(root):
    for path in sources(root):
        user = path.relative_to(root).parts[0]
        allowed = FRONT_ENDS.get(user) or {folder for folder in DEPTH if DEPTH[folder] >= DEPTH[user]}
        for header in sorted(reached(root, path) if user in FRONT_ENDS else includes(root, path)):
            if header.relative_to(root).parts[0] not in allowed:
                yield f"{path.relative_to(root)} includes {header.relative_to(root)}"


def test_every_folder_has_its_place():
    assert {path.name for path in SOURCE.iterdir()} == set(DEPTH)


def test_includes_point_down():
    assert list(violations(SOURCE)) == []


def test_no_folder_is_crowded():
    folders = [path.parent.relative_to(SOURCE) for path in sources(SOURCE)]
    assert {str(f): folders.count(f) for f in folders if folders.count(f) > MOST_FILES} == {}


@pytest.mark.parametrize(
    ("user", "include", "allowed"),
    [
        ("model/blocks", '"store/a.h"', True),
        ("base", '"store/a.h"', False),
        ("base", "<store/a.h>", False),
        ("base", '"../store/a.h"', False),
        ("cli", '"store/a.h"', False),
        ("cli", '"api/opaque.h"', False),
        ("server", '"api/opaque.h"', True),
        ("server", '"api/leaky.h"', False),
    ],
)
def test_the_check_itself(tmp_path, user, include, allowed):
    files = {"store/a.h": "", "api/opaque.h": "", "api/leaky.h": '#include "store/a.h"\n'}
    for name, text in (files | {f"{user}/b.c": f"#include {include}\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert len(list(violations(tmp_path))) == (0 if allowed else 1)
