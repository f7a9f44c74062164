"""The site's navigation. It follows the tables of the README and of the course's first page, so it cannot go stale."""

import re
from typing import NamedTuple

from workbench.book.executed import Lesson
from workbench.course.lessons import title


class Part(NamedTuple):
    """A group of pages in the sidebar. Each page is a label and a path from the repository's root."""

    caption: str
    pages: list[tuple[str, str]]


def course_parts(course_page: str, lessons: list[Lesson]) -> list[Part]:
    """Return a part for each section of `notebooks/README.md`, with the lessons that start the rows of its table."""
    parts = []
    for section in course_page.split("\n## ")[1:]:
        rows = re.findall(r"^\| \[(.*?)\]\((\w+\.ipynb)\)", section, re.MULTILINE)
        parts.append(Part(section.partition("\n")[0], [(label, f"notebooks/{file}") for label, file in rows]))
    listed = {path for part in parts for _, path in part.pages}
    others = [(title(own.notebook).partition(":")[0], f"notebooks/{own.name}.ipynb") for own in lessons]
    more = [page for page in others if page[1] not in listed]
    more += [("Glossary", "notebooks/glossary.md"), ("Figures and slides", "gallery.md")]
    return [Part("Start", [("The course", "notebooks/README.md")]), *parts, Part("More", more)]


def manual_part(readme: str) -> Part:
    """Return the pages that the README's table of the documentation links to, apart from the course."""
    table = readme.partition("\n## Documentation")[2]
    links = re.findall(r"\[([^]]*)\]\(((?!notebooks/)[\w/-]+\.md)\)", table)
    return Part("Manual", [(label[0].upper() + label[1:], path) for label, path in links])
