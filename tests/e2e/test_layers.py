"""A folder includes only the folders below it, and the program sees the library only through sluice.h."""

import os
import re
from pathlib import Path

import pytest
from harness import ROOT

SOURCE = ROOT / "src"
TOP_DOWN = "cli server api pack engine draft chat model text store quantize kernels format hub base"
DEPTH = {folder: depth for depth, folder in enumerate(TOP_DOWN.split())}


def violations(root):
    for path in sorted(root.rglob("*")):
        if path.suffix not in (".c", ".h", ".cu", ".cuh", ".inc"):
            continue
        user = path.relative_to(root).parts[0]
        for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(encoding="utf-8"), re.M):
            # Whatever is in neither place is sluice.h or a system header.
            for header in filter(Path.is_file, (path.parent / name, root / name)):
                used = Path(os.path.relpath(header, root)).parts[0]
                if used != user and (user == "cli" or DEPTH[used] < DEPTH[user]):
                    yield f"{path.relative_to(root)} includes {name}"


def test_every_folder_has_its_place():
    assert {path.name for path in SOURCE.iterdir()} <= set(DEPTH)


def test_includes_point_down():
    assert list(violations(SOURCE)) == []


@pytest.mark.parametrize(
    ("user", "include", "allowed"),
    [
        ("model/blocks", '"store/a.h"', True),
        ("base", '"store/a.h"', False),
        ("base", "<store/a.h>", False),
        ("base", '"../store/a.h"', False),
        ("cli", '"store/a.h"', False),
    ],
)
def test_the_check_itself(tmp_path, user, include, allowed):
    for name, text in (("store/a.h", ""), (f"{user}/b.c", f"#include {include}\n")):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert len(list(violations(tmp_path))) == (0 if allowed else 1)
