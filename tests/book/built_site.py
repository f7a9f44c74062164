"""Checks of a built site, as files and in Chromium."""

import contextlib
import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup
from playwright.sync_api import sync_playwright

from tests.support import CHROMIUM

VIEWS = [(390, "light"), (390, "dark"), (1280, "dark"), (1280, "light")]
# How far the page can be scrolled sideways with everything unfolded, and whether its background is dark.
MEASURE = """() => {
    document.querySelectorAll("details").forEach(fold => fold.open = true);
    const page = document.documentElement;
    const red = parseInt(getComputedStyle(document.body).backgroundColor.slice(4));
    return [page.scrollWidth - page.clientWidth, red < 99];
}"""


def parsed(site):
    return {path: BeautifulSoup(path.read_bytes(), "html.parser") for path in site.rglob("*.html")}


def dead_links(pages):
    anchors = {path: {tag["id"] for tag in page.select("[id]")} | {""} for path, page in pages.items()}
    for path, page in pages.items():
        for tag in page.select("[href], [src]"):
            link = urlsplit(tag.get("href") or tag.get("src"))
            target = (path.parent / unquote(link.path)).resolve() if link.path else path
            if link.scheme:
                is_dead = tag.name != "a"  # only a reader's click may leave the site
            else:
                is_dead = not target.is_file() or unquote(link.fragment) not in anchors.get(target, {""})
            if is_dead:
                yield path.name, link.geturl()


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def browsing(site):
    """Yield a page of Chromium, the site's address, and a list of what went wrong while pages loaded."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(QuietHandler, directory=site))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    root = f"http://127.0.0.1:{server.server_port}/"
    faults = []
    try:
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])
            page = browser.new_page()
            page.on("request", lambda sent: sent.url.startswith((root, "data:")) or faults.append(sent.url))
            page.on("response", lambda response: response.status < 400 or faults.append(response.url))
            page.on("pageerror", lambda error: faults.append(str(error)))
            yield page, root, faults
    finally:
        server.shutdown()
        server.server_close()


def layout_faults(page, root, names):
    for name in names:
        page.goto(root + name)
        for width, theme in VIEWS:
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(color_scheme=theme)
            sideways, is_dark = page.evaluate(MEASURE)
            if sideways > 0 or is_dark != (theme == "dark" and not name.startswith("slides/")):
                yield name, width, theme, sideways
