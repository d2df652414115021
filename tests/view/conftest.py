import json

import pytest
from click.testing import CliRunner

from fbmodel.cli import main
from tests.support import optional, program
from tools.browser import chromium


@pytest.fixture(scope="session")
def _driver():
    optional("netron"), optional("selenium"), program("chromium"), program("chromedriver")
    with chromium() as driver:
        yield driver


class Page:
    """A page of `fbmodel view`, used as a person would."""

    def __init__(self, driver, folder):
        self.driver, self._folder, self.opened = driver, folder, []

    def open(self, *arguments):
        path = self._folder / f"page{len(self.opened)}.html"
        result = CliRunner().invoke(
            main, ["view", *map(str, arguments), "-o", str(path)], catch_exceptions=False
        )
        assert result.exit_code == 0, result.output
        self.opened.append(path.as_uri())
        self.driver.get(self.opened[-1])

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def texts(self, selector):
        script = (
            "return [...document.querySelectorAll(arguments[0])].map((e) => e.innerText ?? e.textContent)"
        )
        return [" ".join(text.split()) for text in self.run(script, selector)]

    def text(self, selector="main"):
        return self.texts(selector)[0]

    def click(self, selector, start=""):
        found = zip(self.driver.find_elements("css selector", selector), self.texts(selector), strict=True)
        next(element for element, text in found if text.startswith(start)).click()
        self.settle()

    def tab(self, name):
        self.click(".tabs a", name)

    def boxes(self):
        return self.texts(".box .title")

    def enter(self, *titles):
        for title in titles:
            self.driver.find_elements("css selector", ".box")[self.boxes().index(title)].click()
            self.settle()

    def press(self, *keys):
        from selenium.webdriver import ActionChains, Keys

        for key in keys:
            ActionChains(self.driver).send_keys(getattr(Keys, key, key)).perform()
            self.settle()

    def search(self, query):
        (box := self.driver.find_element("css selector", "input[type=search]")).clear()
        box.send_keys(query)

    def focused(self):
        return (
            self.run("const at = document.activeElement; return at.ariaLabel ?? at.innerText")
            .split(",")[0]
            .split()[0]
        )

    def trail(self):
        return self.texts(".trail > *")

    def selected(self):
        return self.texts(".box.selected .title")

    def go(self, address):
        self.run("location.hash = arguments[0]", address)
        self.settle()

    def back(self):
        self.driver.back()
        self.settle()

    def choose(self, label):
        self.click("option", label)

    def settle(self):
        self.driver.execute_async_script("requestAnimationFrame(() => setTimeout(arguments[0]))")


@pytest.fixture
def page(_driver, tmp_path, monkeypatch):
    """Every test also fails on a message in the console, and on any request but for its pages."""
    monkeypatch.chdir(tmp_path)
    _driver.get("about:blank")
    _driver.get_log("performance"), _driver.get_log("browser")
    _driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    _driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": ""})
    yield (opened := Page(_driver, tmp_path))
    assert _driver.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in _driver.get_log("performance")]
    asked = [e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"]
    assert [url for url in asked if url != "data:,"] == opened.opened
