"""Finding the code blocks of the README and the manual, and running them.

A page's blocks run in order, in one namespace and in an empty folder that `setups` has prepared.

- `python` is executed. With `title="FILE"` it is written to that file instead.
- `diff title="FILE"` is applied to that file.
- `sh` is run a line at a time. Commands that build the project's environment are only checked.
- `text`, or a block with no language, is output or a diagram.
"""

import importlib.util
import os
import re
import shlex
import subprocess
import sys
import textwrap
import types
import warnings
from dataclasses import dataclass
from pathlib import Path

import stoker
from tests.manual import setups

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"^( *)```(\w*)([^\n]*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
_ONLY_CHECKED = ("make ", "pip ", ".venv/")
_COMMANDS = f"""
python() {{ {shlex.quote(sys.executable)} "$@"; }}
stoker() {{ python -m stoker "$@"; }}
torchrun() {{ python -m torch.distributed.run "$@"; }}
"""


@dataclass(frozen=True)
class Block:
    """One fenced block. `title` is the name of its file, or empty."""

    language: str
    title: str
    text: str
    line: int

    @property
    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines() if self.language == "sh" else []
        return [line for line in lines if line.strip() and not line.startswith("#")]


class Page:
    """A Markdown file with its blocks."""

    def __init__(self, path):
        self.path = path
        text = path.read_text(encoding="utf-8")
        self.blocks = []
        for match in _BLOCK.finditer(text):
            title = "".join(re.findall('title="(.*?)"', match[3]))
            line = text.count("\n", 0, match.start()) + 1
            if match[2] not in ("", "text"):
                self.blocks.append(Block(match[2], title, textwrap.dedent(match[4]), line))

    def __str__(self):
        return self.path.name

    @property
    def is_slow(self):
        """Whether it starts programs or imports a framework, and so is an integration test."""
        return self.path.stem in setups.SLOW or any(
            "stoker.integrations" in block.text
            or any(not command.startswith(_ONLY_CHECKED) for command in block.commands)
            for block in self.blocks
        )

    def run(self, folder, monkeypatch):
        """Runs the blocks in `folder`, and returns what the commands have printed."""
        monkeypatch.chdir(folder)
        module = types.ModuleType("manual_page")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        names = vars(module)
        names.update(setups.common())
        set_up = setups.PAGES.get(self.path.stem, dict)
        names.update(set_up())
        printed = ""
        try:
            with warnings.catch_warnings():
                for block in self.blocks:
                    printed += self._run_block(block, names)
        finally:
            stoker.uninstall()
            for value in names.values():
                if isinstance(value, stoker.DataLoader):
                    value.close()
            names.clear()
        return printed

    def _run_block(self, block, names):
        where = f"{self}:{block.line}"
        if block.language == "sh":
            return "".join(_run_command(command, where) for command in block.commands)
        if block.language == "diff":
            _apply(block, where)
        elif block.title:
            Path(block.title).write_text(block.text, encoding="utf-8")
        else:
            assert block.language == "python", f"{where}: cannot run {block.language!r}"
            # Stoker compiles a class only if it can read its source.
            source = Path(f"{self.path.stem}_line_{block.line}.py").absolute()
            source.write_text(block.text, encoding="utf-8")
            exec(compile(block.text, str(source), "exec"), names)
        return ""


def _apply(block, where):
    lines = block.text.splitlines(keepends=True)
    old = "".join(line[1:] for line in lines if line[0] != "+")
    new = "".join(line[1:] for line in lines if line[0] != "-")
    text = Path(block.title).read_text(encoding="utf-8")
    assert text.count(old) == 1, f"{where}: the lines are not in {block.title} exactly once"
    Path(block.title).write_text(text.replace(old, new), encoding="utf-8")


def _run_command(command, where):
    if command.startswith(_ONLY_CHECKED):
        _check(shlex.split(command, comments=True), where)
        return ""
    environment = os.environ | {"PYTHONPATH": str(Path(stoker.__file__).parents[1])}
    done = subprocess.run(
        ["bash", "-ec", _COMMANDS + command], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, f"{where}: {command}\n{done.stdout}{done.stderr}"
    return done.stdout


def _check(words, where):
    """Checks that the target, the extras or the module exist. `.ci/run` runs most of them."""
    if words[0] == "make":
        done = subprocess.run(["make", "-n", *words[1:]], cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, f"{where}: {done.stderr}"
    elif words[0] == "pip":
        project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
        for extra in re.findall(r"[\[,](\w+)", " ".join(words)):
            assert f"\n{extra} = [" in project, f"{where}: there is no extra {extra}"
    else:
        assert importlib.util.find_spec(words[words.index("-m") + 1]), where


def pages(*, slow):
    """Returns the quick or the slow pages, among those that have a block to run."""
    paths = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
    return [page for page in map(Page, paths) if page.blocks and page.is_slow == slow]
