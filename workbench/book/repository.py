"""The site's one setting, the address of the repository, and the links that follow from it."""

import re
from dataclasses import dataclass

from workbench.errors import WorkbenchError

PUBLISHED_BRANCH = "gh-pages"  # it holds the built site, and so the notebooks that Colab opens
GITHUB = "https://github.com/"
ASKING = re.compile(r'address = input\(".*"\)\.strip\(\)')  # in the first cell of every notebook


@dataclass(frozen=True)
class Repository:
    address: str

    @classmethod
    def at(cls, typed: str) -> "Repository":
        """The address is printed on every page, so one with a user name or a token is refused, and not repeated."""
        address = typed.strip().rstrip("/").removesuffix(".git")
        if not re.fullmatch(r"https://[\w.-]+(:\d+)?(/[\w.~-]+){2,}", address, re.ASCII):
            raise WorkbenchError(
                "--repository takes the public address of the repository, as https://HOST/OWNER/NAME, "
                "with no user name or token in it."
            )
        if address.startswith(GITHUB) and address.count("/") > 4:
            raise WorkbenchError(f"--repository must end with the repository's name, as in {GITHUB}OWNER/NAME.")
        return cls(address)

    def source(self, path: str) -> str:
        """Return the address of a file on the default branch."""
        return f"{self.address}/blob/HEAD/{path}"

    def colab(self, path: str) -> str | None:
        """Return the address that opens a file of the published site in Colab. Colab can only read from GitHub."""
        if not self.address.startswith(GITHUB):
            return None
        name = self.address.removeprefix(GITHUB)
        return f"https://colab.research.google.com/github/{name}/blob/{PUBLISHED_BRANCH}/{path}"

    def with_address(self, colab_cell: str) -> str:
        """Return the code of a notebook's first cell, changed so that it installs from here without asking."""
        return ASKING.sub(f'address = "{self.address}"', colab_cell)
