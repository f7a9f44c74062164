"""`workbench site`: lay the pages out as Sphinx's sources, and let Sphinx and MyST-NB build them."""

import io
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nbformat
from sphinx.application import Sphinx
from sphinx.util.console import nocolor
from sphinx.util.docutils import docutils_namespace, patch_docutils

from workbench.book import race
from workbench.book.contents import course_parts, manual_part
from workbench.book.executed import Lesson, executed_lessons, tags
from workbench.book.lesson_page import DOWNLOADS, lesson_page
from workbench.book.outputs import LessonOutputs, render
from workbench.book.repository import Repository
from workbench.book.slides import write_slides
from workbench.course.lessons import all_lessons, read_notebook, title
from workbench.errors import WorkbenchError, real_number
from workbench.files import PACKAGE, announce, move, write_text
from workbench.outputs import locked, set_aside

CHECKOUT = PACKAGE.parent
# These keep their paths, so that the links between them work on the site as they do in the repository.
PAGES = ("CHANGELOG.md", "CONTRIBUTING.md", "docs/*.md", "notebooks/*.md", "data/*/README.md", "data/*/*.csv")
HTML = "html"  # in the output folder: the site itself
RUN = "run"  # and the executed lessons
SETTINGS: dict[str, Any] = {
    "project": "LLM workbench",
    "extensions": ["myst_nb", "sphinx.ext.githubpages"],
    "nb_execution_mode": "off",
    "myst_heading_anchors": 4,
    "myst_update_mathjax": False,
    "suppress_warnings": ["toc.not_included", "misc.highlighting_failure"],  # Python with a notebook's ! lines
    "smartquotes": False,  # they would turn an option's two hyphens into a dash
    "html_theme": "furo",
    "html_title": "LLM workbench",
    "html_static_path": [str(Path(__file__).with_name("static"))],
    "html_css_files": ["book.css"],
    "html_favicon": str(Path(__file__).with_name("static") / "favicon.svg"),
    "html_copy_source": False,
    "html_show_copyright": False,
    "html_use_index": False,
}


def _write_pages(lessons: list[tuple[Lesson, LessonOutputs]], repository: Repository | None, sources: Path) -> None:
    for path in (path for pattern in PAGES for path in CHECKOUT.glob(pattern)):
        name = path.relative_to(CHECKOUT).as_posix()
        text = path.read_text("utf-8")
        if repository and path.suffix == ".md":
            text += f'\n<p class="aside"><a href="{repository.source(name)}">The source of this page</a></p>\n'
        write_text(sources / name, text)
    for lesson, outputs in lessons:
        page = lesson_page(lesson, outputs, repository)
        write_text(sources / "notebooks" / f"{lesson.name}.ipynb", nbformat.writes(page))
    parts = course_parts((CHECKOUT / "notebooks/README.md").read_text("utf-8"), [lesson for lesson, _ in lessons])
    parts.append(manual_part((CHECKOUT / "README.md").read_text("utf-8")))
    write_text(sources / "index.md", render("index.md", parts=parts, repository=repository, race=race.recording()))
    galleries = [(lesson.name, title(lesson.notebook), outputs.figures) for lesson, outputs in lessons]
    write_text(sources / "gallery.md", render("gallery.md", galleries=galleries))


def _run_sphinx(sources: Path, site: Path) -> None:
    """Any warning fails the build. Most are about a link to a page or a heading that does not exist."""
    nocolor()
    warnings = io.StringIO()
    with patch_docutils(), docutils_namespace():
        Sphinx(sources, None, site, sources.with_name("doctrees"), "html", SETTINGS, None, warnings).build()
    if warnings.getvalue():
        found = warnings.getvalue().replace(str(sources.resolve()), str(CHECKOUT))
        raise WorkbenchError(f"The site was not built. Correct these pages, and then add --reuse:\n{found}")


def _write_downloads(repository: Repository | None, site: Path) -> None:
    for path in all_lessons():
        notebook = read_notebook(path)
        for cell in notebook.cells:
            if repository and "colab" in tags(cell):
                cell.source = repository.with_address(cell.source)
        write_text(site / DOWNLOADS / path.name, nbformat.writes(notebook))


def write_site(executed: list[Lesson], repository: Repository | None, scratch: Path) -> Path:
    """Build the site in a folder below `scratch`, and return that folder."""
    site = scratch / HTML
    lessons = [(lesson, LessonOutputs(lesson)) for lesson in executed]
    _write_pages(lessons, repository, scratch / "sources")
    _run_sphinx(scratch / "sources", site)
    for figure in (figure for _, outputs in lessons for figure in outputs.figures):
        figure.save(site)
    shutil.copy(CHECKOUT / "docs/images/race.svg", site / "figures")
    _write_downloads(repository, site)
    write_slides(lessons, site)
    return site


def build_site(folder: Path, quick: bool, reuse: Path | bool, address: str | None, timeout: float) -> Path:
    """Execute the lessons and build the site in `folder`. Returns the path of its first page.

    `reuse` is True for the lessons of the last build, or the folder of a `workbench run` to look in before that.
    """
    if not (CHECKOUT / "docs").is_dir():
        raise WorkbenchError("The site includes the manual, which only a checkout has. Run `make site` in a checkout.")
    if isinstance(reuse, Path) and not any((reuse / path.stem / path.name).exists() for path in all_lessons()):
        raise WorkbenchError(f"{reuse} holds no executed lesson. Give --reuse a folder that `workbench run` wrote.")
    repository = Repository.at(address) if address else None
    earlier_runs = [reuse, folder / RUN] if isinstance(reuse, Path) else [folder / RUN] if reuse else []
    with locked(folder), TemporaryDirectory(prefix=".building-", dir=folder) as scratch:
        lessons = executed_lessons(folder / RUN, earlier_runs, quick, real_number("--timeout", timeout, 1))
        announce("Building the pages.")
        site = write_site(lessons, repository, Path(scratch))
        set_aside(folder, [HTML])
        move(site, folder / HTML)
    return folder / HTML / "index.html"
