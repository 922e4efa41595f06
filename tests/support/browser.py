"""Chromium, with no network."""

import os
import shutil
from contextlib import ExitStack, contextmanager

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains


@contextmanager
def chromium(downloads):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    flags = "headless disable-gpu disable-quic disable-background-networking disable-component-update disable-sync"
    for flag in [*flags.split(), "window-size=1280,1000", "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]:
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


DESKTOP, PHONE = (1280, 900), (375, 720)


class Page:
    """A report in the browser. Each action waits until the page has drawn its result."""

    def __init__(self, browser, downloads):
        self.browser, self.downloads = browser, downloads

    def resize(self, size):
        is_phone = size == PHONE
        screen = {
            "width": size[0],
            "height": size[1],
            "screenWidth": size[0],
            "screenHeight": size[1],
            "deviceScaleFactor": 1,
            "mobile": is_phone,
        }
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        self.browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": is_phone})
        return self

    def open(self, where, view=""):
        """Load a file or an address afresh. A file must load nothing else."""
        self.browser.get("about:blank")
        self.browser.get_log("browser")
        self.browser.get((where if isinstance(where, str) else where.as_uri()) + view)
        self.settle()
        if not isinstance(where, str):
            assert self.run("return performance.getEntriesByType('resource').length") == 0
            assert self.run("return [...document.images].every(image => image.naturalWidth > 0)")
        return self

    def settle(self):
        self.browser.execute_async_script(
            """const isBusy = () => document.body.ariaBusy === "true" ||
                (typeof route === "object" && (typing || JSON.stringify(route) !== JSON.stringify(readAddress())));
            const look = () => (isBusy() ? setTimeout(look, 5) : arguments[0]());
            setTimeout(look)"""
        )
        assert [entry for entry in self.browser.get_log("browser") if entry["level"] == "SEVERE"] == []
        return self

    def run(self, script, *arguments):
        return self.browser.execute_script(script, *arguments)

    def one(self, selector):
        return self.browser.find_element("css selector", selector)

    def text(self, selector):
        """Gives the text of the first match in one step, since a live page may replace it between two."""
        return " ".join(self.run("return document.querySelector(arguments[0])?.innerText ?? ''", selector).split())

    def texts(self, selector):
        found = self.run("return [...document.querySelectorAll(arguments[0])].map(one => one.innerText)", selector)
        return [" ".join(text.split()) for text in found]

    def go(self, view):
        self.run("location.hash = arguments[0]", view)
        return self.settle()

    def back(self):
        self.browser.back()
        return self.settle()

    def click(self, selector):
        self.one(selector).click()
        return self.settle()

    def press(self, *keys):
        ActionChains(self.browser, 0).send_keys(*keys).perform()
        return self.settle()

    def tap(self, x, y):
        for kind, points in ("touchStart", [{"x": x, "y": y}]), ("touchEnd", []):
            self.browser.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        return self.settle()

    def middle_of(self, selector):
        script = """const found = document.querySelector(arguments[0]);
            found.scrollIntoView({block: "center"});
            const box = found.getClientRects()[0];
            return [box.x + box.width / 2, box.y + box.height / 2]"""
        return self.run(script, selector)

    def rows(self, table):
        cells = "[...row.cells].map(cell => cell.textContent)"
        return self.run(f"return [...document.querySelectorAll('{table} tbody tr')].map(row => {cells})")

    def head(self):
        pairs = "[...document.querySelectorAll('[data-part] dl div')].map(pair => [...pair.children])"
        return dict(self.run(f"return {pairs}.map(pair => pair.map(part => part.textContent))"))

    def fields(self):
        """Gives the open record's values, without their notes."""
        pair = "[pair.firstChild.textContent, pair.lastChild.firstChild?.textContent.replace(/Copy$/, '')]"
        return dict(self.run(f"return [...document.querySelectorAll('#fields > div')].map(pair => {pair})"))

    def search(self, words):
        """Gives the rows that a search finds: title, signer, round, block, summary and file."""
        self.run("byId('search').value = arguments[0]; byId('find').requestSubmit()", words)
        return self.settle().rows("#records")

    def cell(self, round_id, node):
        """Gives the middle of a cell in the window, and the colour in its corner."""
        if self.run("return route.view") != "clients":
            self.go("#/clients")
        x, y, colour = self.run(
            """canvas.scrollIntoView({block: "center"});
            const x = grid.left + (arguments[0] - 1) * grid.width - frame.scrollLeft;
            const box = canvas.getBoundingClientRect();
            const y = TOP + grid.rowOf.get(arguments[1]) * grid.height - frame.scrollTop;
            const colour = canvas.getContext("2d").getImageData(x + 3, y + 3, 1, 1).data;
            return [box.x + x + grid.width / 2, box.y + y + grid.height / 2, [...colour]]""",
            round_id,
            node,
        )
        return x, y, "#{:02x}{:02x}{:02x}".format(*colour)

    def point_at(self, round_id, node):
        """Moves the mouse to a cell, and gives what the page says of it."""
        x, y, _ = self.cell(round_id, node)
        actions = ActionChains(self.browser, 0)
        actions.w3c_actions.pointer_action.move_to_location(round(x), round(y))
        actions.perform()
        return self.settle().text("#cell")

    def is_too_wide(self):
        return self.run("return document.documentElement.scrollWidth") > self.run("return screen.width") + 1


_PAGE = pytest.StashKey[Page]()


@pytest.fixture
def page(pytestconfig, tmp_path_factory):
    """One browser for all the modules that import this fixture, at a desktop's size."""
    if _PAGE not in pytestconfig.stash:
        pytestconfig.add_cleanup((stack := ExitStack()).close)
        downloads = tmp_path_factory.mktemp("downloads")
        pytestconfig.stash[_PAGE] = Page(stack.enter_context(chromium(downloads)), downloads)
    yield pytestconfig.stash[_PAGE].resize(DESKTOP)
    pytestconfig.stash[_PAGE].browser.get("about:blank")
