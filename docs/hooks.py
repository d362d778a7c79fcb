"""Makes the site from pages that also read as plain Markdown in the repository.

The README becomes the home page. The changelog and each example get a page, for the
manual's links. The names that api.md lists become their docstrings, and a table row
that starts with such a name links there.
"""

import ast
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1]
LISTED_NAME = re.compile(r"^- `([\w.]+)`$", re.M)
UNSEARCHED = "---\nsearch:\n  exclude: true\n---\n"


def on_files(files, config):
    def add(path, text, inclusion=InclusionLevel.NOT_IN_NAV):
        files.append(File.generated(config, path, content=text, inclusion=inclusion))

    for source, page in ("README.md", "index.md"), ("CHANGELOG.md", "CHANGELOG.md"):
        text = (ROOT / source).read_text("utf-8").replace("](docs/", "](")
        text = text.replace("](examples)", "](examples/index.md)")
        add(page, text, InclusionLevel.INCLUDED)

    index = "# Examples\n\n| File | Is |\n| --- | --- |\n"
    for path in sorted((ROOT / "examples").rglob("*.py")):
        name, code = path.relative_to(ROOT / "examples"), path.read_text("utf-8")
        name = name.as_posix()
        summary = (ast.get_docstring(ast.parse(code)) or "").partition("\n")[0]
        index += f"| [`{name}`]({name}.md) | {summary} |\n"
        text = f"{UNSEARCHED}# examples/{name}\n\n````python\n{code}````\n"
        add(f"examples/{name}.md", text)
    add("examples/index.md", index)
    return files


def on_page_markdown(markdown, page, config, files):
    if page.file.src_uri == "api.md":
        return LISTED_NAME.sub(r"::: optax_surgery.\1\n", markdown)
    markdown = markdown.replace("](../CHANGELOG.md", "](CHANGELOG.md")
    reference = files.get_file_from_path("api.md").content_string
    for name in LISTED_NAME.findall(reference):
        link = f"[`{name}`](api.md#optax_surgery.{name})"
        markdown = markdown.replace(f"\n| `{name}` |", f"\n| {link} |")
    return re.sub(r"\]\((?:\.\./)?(examples/[\w/]+\.py)\)", r"](\1.md)", markdown)
