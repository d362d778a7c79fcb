"""Makes the site from pages that also read as plain Markdown in the repository.

The README becomes the home page. Each example gets a page, for the manual's links to
it. The names that api.md lists become their docstrings, and a table row that starts
with such a name links there.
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

    readme = (ROOT / "README.md").read_text("utf-8").replace("](docs/", "](")
    readme = readme.replace("](examples)", "](examples/index.md)")
    add("index.md", readme, InclusionLevel.INCLUDED)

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
    reference = files.get_file_from_path("api.md").content_string
    for name in LISTED_NAME.findall(reference):
        link = f"[`{name}`](api.md#optax_surgery.{name})"
        markdown = markdown.replace(f"\n| `{name}` |", f"\n| {link} |")
    return re.sub(r"\]\((?:\.\./)?(examples/[\w/]+\.py)\)", r"](\1.md)", markdown)
