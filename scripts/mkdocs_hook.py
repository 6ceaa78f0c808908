"""Lays the site out as the repository is, so that one relative link works in both."""

import runpy
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parent.parent


def on_files(files, config):
    for file in [file for file in files if file.src_dir == config.docs_dir]:
        files.remove(file)
    for pattern in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**/*.*", "examples/*.py"):
        for path in ROOT.glob(pattern):
            name = path.relative_to(ROOT).as_posix()
            files.append(File.generated(config, name, abs_src_path=str(path), inclusion=InclusionLevel.INCLUDED))


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri == "docs/api.md":
        return runpy.run_path(str(ROOT / "scripts/api_page.py"))["render"](with_notes=True)
    return markdown
