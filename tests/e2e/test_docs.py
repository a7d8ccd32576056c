"""The docs against the tree and the program: their links, the paths that they cite, and their commands."""

import functools
import re

import pytest
from harness import ROOT, run

FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.M | re.S)
CODE_SPAN = re.compile(r"`([^`]+)`")
LINK = re.compile(r"\]\(([^)\s]+)\)")
# A path from the root. It may have wildcards, and it does not end in a sentence's full stop.
PATH = r"(?<![\w/.-])(?:{})/[\w./*-]*[\w/*]"
TEST_PROGRAM = re.compile(r"\bbuild[\w-]*/tests/(?:\w+/)?(\w+)")
# A command's arguments end at a pipe, a comment, or the "--" after which they are another program's.
COMMAND = re.compile(r"(?<![\w-])sluice ([a-z]+)\b(.*?)(?= -- |[|;&)#]|$)", re.M)
CODE_FOLDERS = ("src", "include", "web", "python", "scripts", "examples", "cmake", "bench", "tests")
CODE_SUFFIXES = ("", ".c", ".h", ".cu", ".cuh", ".def", ".js", ".html", ".py", ".cmake")


def pages(root):
    return sorted([*root.glob("*.md"), *root.glob("docs/**/*.md"), *root.glob("bench/**/*.md")])


def read(path):
    return path.read_text(encoding="utf-8", errors="replace")


def anchors(page):
    """The ids that GitHub gives a page's headings. A repeated one gets a number."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(page)), re.M)
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{slug}-{n}" if (n := slugs[:i].count(slug)) else slug for i, slug in enumerate(slugs)}


def links(page):
    """Yields each relative link, with the file and the anchor that it names."""
    for link in LINK.findall(CODE_SPAN.sub("", FENCE.sub("", read(page)))):
        if not re.match(r"[a-z]+:", link):
            name, _, anchor = link.partition("#")
            yield link, (page.parent / name).resolve() if name else page, anchor


def broken_links(root):
    for page in pages(root):
        for link, target, anchor in links(page):
            if not target.exists() or (anchor and anchor not in anchors(target)):
                yield f"{page.relative_to(root)}: {link}"


def missing_paths(root):
    """A capital NAME in a path is a placeholder. A program in a build's tests/ needs a source in tests/."""
    for page in pages(root):
        text = read(page)
        for path in re.findall(PATH.format("|".join((*CODE_FOLDERS, "docs"))), text):
            if "NAME" not in path and not any(root.glob(path.rstrip("/"))):
                yield f"{page.relative_to(root)}: {path}"
        for program in TEST_PROGRAM.findall(text):
            if not any(root.glob(f"tests/*/{program}.c")):
                yield f"{page.relative_to(root)}: tests/*/{program}.c"


def missing_pages(root):
    files = [path for folder in CODE_FOLDERS for path in sorted((root / folder).rglob("*"))]
    for file in files:
        if file.suffix in CODE_SUFFIXES and file.is_file() and not file.samefile(__file__):
            for path in re.findall(PATH.format("docs"), read(file)):
                if not any(root.glob(path)):
                    yield f"{file.relative_to(root)}: {path}"


@functools.cache
def flags_of(command):
    """The flags that a command's help lists, with their other names. None if there is no such command."""
    result = run("help", command)
    if result.returncode:
        return None
    return set(re.findall(r"(?:^  |Also\s+)(--[a-z-]+)", result.stdout.decode(), re.M))


def shell_code(text):
    blocks = [code.replace("\\\n", " ") for language, code in FENCE.findall(text) if language in ("", "sh")]
    spans = [span.replace("\n", " ") for span in CODE_SPAN.findall(FENCE.sub("", text))]
    # Quoted text is a flag's value, unless it is the substitution of a command.
    return re.sub(r'"(?!\$\()[^"\n]*"', "", "\n".join(blocks + spans))


def unknown_flags(root):
    for page in pages(root):
        for command, arguments in COMMAND.findall(shell_code(read(page))):
            known = flags_of(command)
            if known is None:
                yield f"{page.relative_to(root)}: sluice {command}"
                continue
            for flag in re.findall(r"(?<!\S)--[\w-]+", arguments):
                if flag not in known:
                    yield f"{page.relative_to(root)}: sluice {command} {flag}"


def unlisted_pages(root):
    listed = {target for _, target, _ in links(root / "README.md")}
    return (str(page.relative_to(root)) for page in sorted(root.glob("docs/**/*.md")) if page not in listed)


CHECKS = [broken_links, missing_paths, missing_pages, unknown_flags, unlisted_pages]


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_the_docs_have_no(check):
    assert list(check(ROOT)) == []


SOUND_TREE = {
    "README.md": "# Sluice\n[A](docs/a.md#the-top_k-flag), [B](docs/a.md#the-top_k-flag-1), [C](#sluice),\n"
    "[D](https://example.org/x), `[E](nowhere)`, `src/*.c`, `src/NAME.h`, `build/tests/tool` and src/a.c.\n",
    "docs/a.md": "## The `top_k` flag\n## The `top_k` flag\n"
    '```sh\n# A comment\nsluice generate M --prompt "--quoted" \\\n  --max-new-tokens 1 | cat --number\n'
    "sluice codex -- --theirs\n```\n",
    "src/a.c": "/* See docs/a.md. */\n",
    "tests/tools/tool.c": "",
}


@pytest.mark.parametrize(
    ("file", "addition", "expected"),
    [
        ("README.md", "", []),
        ("docs/a.md", "[x](b.md)", ["docs/a.md: b.md"]),
        ("docs/a.md", "[`x`](#a-comment)", ["docs/a.md: #a-comment"]),
        ("docs/a.md", "[x](../README.md#install)", ["docs/a.md: ../README.md#install"]),
        ("docs/a.md", "`src/b.c` and `bench/*.py`", ["docs/a.md: src/b.c", "docs/a.md: bench/*.py"]),
        ("docs/a.md", "`build-sanitized/tests/gone`", ["docs/a.md: tests/*/gone.c"]),
        ("src/a.c", "/* See docs/b.md. */", ["src/a.c: docs/b.md"]),
        ("docs/a.md", "```sh\nbuild/sluice plan M \\\n  --seed=1\n```", ["docs/a.md: sluice plan --seed"]),
        ("docs/a.md", '```sh\neval "$(sluice complete)"\n```', ["docs/a.md: sluice complete"]),
        ("docs/a.md", "`sluice models --all`", ["docs/a.md: sluice models --all"]),
        ("docs/b.md", "# B", ["docs/b.md"]),
    ],
)
def test_the_checks_themselves(tmp_path, file, addition, expected):
    for name, text in (SOUND_TREE | {file: SOUND_TREE.get(file, "") + addition}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert [problem for check in CHECKS for problem in check(tmp_path)] == expected
