"""MkDocs hooks. The pages are written to be read in the repository, and these make them work as a site too."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
LANGUAGES = {".py": "python", ".yaml": "yaml"}
LINK = re.compile(r"\[([^\]]*)\]\(([^):#\s]+)(#[^)]*)?\)")


def on_files(files, config):
    """Add the pages in the repository's root, a page for each example, and the notebooks as downloads."""
    for source, name in ROOT_PAGES.items():
        files.append(File.generated(config, name, abs_src_path=str(ROOT / source)))
    for path in ROOT.glob("examples/*"):
        if language := LANGUAGES.get(path.suffix):
            page = f"# examples/{path.name}\n\n```{language}\n{path.read_text()}```\n"
            files.append(File.generated(config, f"examples/{path.name}.md", content=page))
    for path in ROOT.glob("notebooks/*.ipynb"):
        files.append(File.generated(config, f"notebooks/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, page, config, files):
    """Point each link at its target's place in the site. A link to a file that the site lacks becomes plain text."""
    name = page.file.src_uri
    folder = "" if name in ROOT_PAGES.values() else posixpath.dirname(f"docs/{name}")

    def relink(link):
        path = posixpath.normpath(posixpath.join(folder, link[2]))
        if not (ROOT / path).exists():
            return link[0]  # MkDocs reports it
        target = ROOT_PAGES.get(path, path.removeprefix("docs/"))
        for candidate in (target, f"{target}.md"):
            if files.get_file_from_path(candidate):
                return f"[{link[1]}]({posixpath.relpath(candidate, posixpath.dirname(name) or '.')}{link[3] or ''})"
        return link[1]

    return re.sub(r"<!-- site only\n(.*?)-->", r"\1", LINK.sub(relink, markdown), flags=re.DOTALL)


def on_page_content(html, page, config, files):
    """Drop the Sphinx roles of the docstrings, and keep the names."""
    return re.sub(r":(class|func|meth|attr|data):(?=<code>)", "", html)
