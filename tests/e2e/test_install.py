"""The three ways to install, each used from outside the checkout, with the examples."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from harness import BUILD, ROOT, hub_model, output
from scripted import HELLO

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"

pytestmark = pytest.mark.skipif(not (BUILD / "libsluice.so").exists(), reason="there is no shared library")


def shell(*command, cwd="/", **environment):
    """The standard output of a command that must succeed."""
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def only(folder, pattern):
    [path] = folder.rglob(pattern)
    return path


def check_printed(share, manual):
    assert manual == output("help", "--man")
    for name, file in (("bash", "completions/sluice"), ("zsh", "_sluice"), ("fish", "sluice.fish")):
        assert only(share, file).read_text() == output("completion", name)


@pytest.fixture(scope="module")
def version():
    return output("--version").split()[1]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It is moved after it has been installed."""
    folder = tmp_path_factory.mktemp("install")
    shell("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_the_library_is_versioned_and_exports_the_headers_names_alone(prefix):
    library = only(prefix, "libsluice.so")
    assert library.resolve().name == "libsluice.so.1"
    assert "soname: [libsluice.so.1]" in shell("readelf", "--dynamic", library)
    headers = "".join(path.read_text() for path in (prefix / "include").iterdir())
    declared = set(re.findall(r"\b(sl_\w+)\(", headers))
    assert "sl_generate" in declared
    assert (
        set(shell("nm", "--dynamic", "--defined-only", "--format=just-symbols", library).split()) == declared
    )


def test_the_headers_are_plain_c_and_cpp(prefix):
    for header in (prefix / "include").iterdir():
        for language, standard in (("c", "c99"), ("c++", "c++11")):
            shell("cc", "-x", language, f"-std={standard}", "-pedantic-errors", "-fsyntax-only", header)


def test_the_manual_and_the_completions(prefix):
    check_printed(prefix / "share", (prefix / "share/man/man1/sluice.1").read_text())


def test_the_c_example_by_pkg_config(prefix, version, scripted_model, tmp_path):
    search = {"PKG_CONFIG_PATH": only(prefix, "sluice.pc").parent}
    assert shell("pkg-config", "--modversion", "sluice", **search).strip() == version
    flags = shell("pkg-config", "--cflags", "--libs", "sluice", **search).split()
    shell("cc", "-Wall", "-Wextra", "-Werror", only(prefix, "answer.c"), *flags, "-o", tmp_path / "answer")
    libraries = only(prefix, "libsluice.so").parent
    assert shell(tmp_path / "answer", scripted_model, "64M", "hi", LD_LIBRARY_PATH=libraries) == HELLO + "\n"


def test_the_c_example_by_cmake(prefix, scripted_model, tmp_path):
    shell("cmake", "-S", only(prefix, "examples"), "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    shell("cmake", "--build", tmp_path)
    assert shell(tmp_path / "answer", scripted_model, "64M", "hi") == HELLO + "\n"
    refused = subprocess.run(
        [tmp_path / "answer", scripted_model, "1M", "hi"], capture_output=True, text=True
    )
    assert (refused.returncode, "budget" in refused.stderr) == (1, True)


@pytest.mark.skipif(not shutil.which("dpkg-shlibdeps"), reason="needs dpkg-dev")
def test_the_debian_package(version, tmp_path):
    shell("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", tmp_path)
    [package], root = tmp_path.glob(f"sluice_{version}_*.deb"), tmp_path / "root"
    assert "libjson-c" in shell("dpkg-deb", "--field", package, "Depends")
    shell("apt-get", "install", "--simulate", package)
    shell("dpkg-deb", "--raw-extract", package, root)
    assert "ldconfig" in (root / "DEBIAN/postinst").read_text()
    check_printed(root / "usr/share", shell("zcat", root / "usr/share/man/man1/sluice.1.gz"))
    assert (root / "usr/share/zsh/vendor-completions/_sluice").exists()

    flags = ("--budget", "200M", "--temperature", 0, "--max-tokens", 10, "--threads", 1)
    assert "Paris" in shell(
        root / "usr/bin/sluice", "generate", hub_model(SMOLLM2), "--prompt", QUESTION, *flags
    )


def committed_copy(folder):
    """A repository that has the working tree as its one commit."""
    for name in shell("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for step in (["init"], ["add", "."], ["commit", "--message=All"]):
        shell("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *step, cwd=folder)
    return folder


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_pip_from_a_git_url(version, tmp_path):
    pytest.importorskip("scikit_build_core")
    source, environment = committed_copy(tmp_path / "source"), tmp_path / "environment"
    shell(sys.executable, "-m", "venv", "--without-pip", environment)
    # With the flags and the folder of `make test`, ccache has every object.
    settings = ["build-dir=build", "cmake.define.SLUICE_WERROR=ON", "cmake.define.SLUICE_CUDA=OFF"]
    options = ["--no-index", "--no-build-isolation", *(f"--config-settings={one}" for one in settings)]
    pip = (sys.executable, "-m", "pip", "--no-cache-dir")
    shell(
        *pip,
        "wheel",
        *options,
        f"git+file://{source}",
        cwd=tmp_path,
        TMPDIR=tmp_path,
        CCACHE_BASEDIR=tmp_path,
        CC=os.environ.get("CC", "cc"),
    )
    [wheel] = tmp_path.glob(f"sluice-{version}-py3-none-*.whl")
    python = environment / "bin/python"
    shell(*pip, "--python", python, "install", "--no-index", wheel)
    shutil.rmtree(source)

    assert shell(environment / "bin/sluice", "--version") == output("--version")
    check_printed(environment / "share", (environment / "share/man/man1/sluice.1").read_text())
    assert only(environment, "sluice/py.typed").with_name("libsluice.so").exists()
    example = ROOT / "examples/conversation.py"
    said = shell(python, "-I", example, hub_model(SMOLLM2), "400M", QUESTION, "And of Italy?")
    assert re.search(r"Paris.*> And of Italy\?.*Rome", said, re.S)


def test_on_macos_homebrew_installs_what_is_missing(tmp_path):
    programs = {
        "uname": "echo Darwin",
        "brew": f'[ $1 = list ] && exec [ $3 = cmake ]; echo "$@" >>{tmp_path}/log',
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    shell("make", "build-packages", cwd=ROOT, PATH=f"{tmp_path}:{os.environ['PATH']}")
    commands = (tmp_path / "log").read_text().splitlines()
    assert "install json-c" in commands
    assert "install cmake" not in commands
