"""MkDocs hooks, which add the repository's top-level pages and fill in the generated lists.

A line `<!-- generated: NAME -->` in a page is replaced by the result of `GENERATORS[NAME]`.
"""

import re
from pathlib import Path
from typing import Any

import operations
import reference
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
#: The site's name for each file that lives outside `docs`.
TOP_LEVEL = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
    "LICENSE": "licence.md",
}
GENERATORS = {"operations": operations.markdown, "reference": reference.markdown}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for source, name in TOP_LEVEL.items():
        text = (ROOT / source).read_text(encoding="utf-8")
        files.append(File.generated(config, name, content=text.replace("](docs/", "](")))
    return files


def _warnings_as_sections(markdown: str) -> str:
    """Turns each warning's row into a section, which has an anchor and fits a phone."""
    markdown = markdown.replace("| Code | Cause | Cure |\n|---|---|---|\n", "")
    row = r"(?m)^\| (`[a-z-]+`) \| (.*) \| (.*) \|$"
    return re.sub(row, r"#### \1\n\n\2.\n\n**Cure:** \3.\n", markdown)


def on_page_markdown(markdown: str, page: Page, **keywords: Any) -> str:
    if page.file.src_uri == "troubleshooting.md":
        markdown = _warnings_as_sections(markdown)
    for source, name in TOP_LEVEL.items():
        markdown = re.sub(rf"\]\((\.\./)?{re.escape(source)}", f"]({name}", markdown)
    return re.sub(r"(?m)^<!-- generated: (\w+) -->$", lambda m: GENERATORS[m[1]](), markdown)
