"""Headless Chromium, driven by its DevTools protocol over a pipe, with a user's own keys and clicks."""

import base64
import contextlib
import itertools
import json
import os
import select
import shutil
import subprocess

import pytest
from serving import eventually

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--no-sandbox",  # CI runs as root, and the browser sees only this page
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--no-first-run",
    # Fewer processes and pages of its own, for less CPU.
    "--in-process-gpu",
    "--disable-site-isolation-trials",
    "--disable-back-forward-cache",
    "--enable-features=NetworkServiceInProcess2",
    "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI,SpareRendererForSitePerProcess",
    # It talks to the tests' servers and to nothing else.
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-extensions",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    # A desktop's mouse, which a headless browser would not report.
    "--blink-settings=primaryHoverType=2,availableHoverTypes=2",
]
KEY_CODES = {"Enter": 13, "Tab": 9, "Escape": 27, "End": 35, "Home": 36}
SHIFT = 8


class PageLeftError(Exception):
    """The page navigated while a call was under way."""


class Browser:
    """It has one tab. `problems` gathers exceptions and breaches of the policy, and `urls` every request."""

    def __init__(self, process, downloads):
        self.process, self.downloads = process, downloads
        self.ids, self.unread, self.session = itertools.count(1), b"", {}
        self.problems, self.urls, self.loaded = [], [], False
        self.call("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(downloads))
        tab = self.call("Target.createTarget", url="about:blank")["targetId"]
        self.session = self.call("Target.attachToTarget", targetId=tab, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def send(self, method, **params):
        number = next(self.ids)
        message = {"id": number, "method": method, "params": params} | self.session
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        self.process.stdin.flush()
        return number

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], 120)[0], "Chromium does not answer"
            more = os.read(self.process.stdout.fileno(), 1 << 20)
            assert more, "Chromium has ended"
            self.unread += more
        message, self.unread = self.unread.split(b"\0", 1)
        return json.loads(message)

    def note(self, message):
        event, params = message.get("method"), message.get("params")
        if event == "Page.loadEventFired":
            self.loaded = True
        elif event == "Runtime.exceptionThrown":
            self.problems.append(params["exceptionDetails"])
        elif event == "Log.entryAdded" and params["entry"]["source"] == "security":
            self.problems.append(params["entry"]["text"])
        elif event == "Network.requestWillBeSent":
            self.urls.append(params["request"]["url"])
        elif event == "Page.javascriptDialogOpening":
            if params["type"] != "beforeunload":
                self.problems.append(params)
            self.send("Page.handleJavaScriptDialog", accept=True)

    def call(self, method, **params):
        number = self.send(method, **params)
        while (message := self.receive()).get("id") != number:
            self.note(message)
        if "navigated" in message.get("error", {}).get("message", ""):
            raise PageLeftError
        assert "error" not in message, message
        return message["result"]

    def run(self, function, *arguments):
        """The result of a JavaScript function."""
        expression = f"({function})(...{json.dumps(arguments)})"
        result = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def go(self, url):
        """The query makes it load afresh even if only the fragment differs."""
        address, mark, fragment = url.partition("#")
        self.loaded = False
        self.call("Page.navigate", url=f"{address}?{next(self.ids)}{mark}{fragment}")
        while not self.loaded:
            self.note(self.receive())

    def open(self, url):
        self.go(url)
        self.wait("main")

    def resize(self, width, height, scale=1):
        self.call(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=scale,
            mobile=False,
        )

    def prefer(self, scheme):
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])

    def texts(self, selector):
        """Of the matching elements that are displayed, which is none while the page reloads itself."""
        shown = "(s) => [...document.querySelectorAll(s)].filter((e) => e.checkVisibility())"
        try:
            return self.run(f"(s) => ({shown})(s).map((e) => e.innerText)", selector)
        except PageLeftError:
            return []

    def wait(self, selector, words=""):
        """The text of the first such element that is displayed and has those words, once there is one."""
        try:
            return eventually(lambda: [t for t in self.texts(selector) if words in t], pause=0.05)[0]
        except AssertionError:
            pytest.fail(
                f"no {selector} has {words!r}: {self.texts(selector)} {self.texts('body')} {self.problems}"
            )

    def locate(self, selector, words=""):
        self.wait(selector, words)
        place = """(selector, words) => {
            const element = [...document.querySelectorAll(selector)]
                .find((e) => e.checkVisibility() && e.innerText.includes(words));
            element.scrollIntoView({block: "nearest"});
            const box = element.getBoundingClientRect();
            return {x: box.x + box.width / 2, y: box.y + box.height / 2};
        }"""
        return self.run(place, selector, words)

    def click(self, selector, words=""):
        point = self.locate(selector, words)
        for action in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=action, button="left", clickCount=1, **point)

    def press(self, key, modifiers=0):
        event = {"key": key, "windowsVirtualKeyCode": KEY_CODES[key], "modifiers": modifiers}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" if key == "Enter" else "", **event)
        self.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def type(self, text):
        self.call("Input.insertText", text=text)

    def fill(self, selector, text):
        self.click(selector)
        self.run("() => document.activeElement.select()")
        self.type(text)

    def tab_to(self, selector):
        for _ in range(60):
            if self.run("(s) => document.activeElement.matches(s)", selector):
                return
            self.press("Tab")
        pytest.fail(f"the Tab key never reaches {selector}")

    def upload(self, selector, paths):
        field = self.call("Runtime.evaluate", expression=f"document.querySelector({json.dumps(selector)})")
        self.call("DOM.setFileInputFiles", files=list(map(str, paths)), objectId=field["result"]["objectId"])

    def drop(self, selector, paths):
        data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
        for action in ("dragEnter", "dragOver", "drop"):
            self.call("Input.dispatchDragEvent", type=action, data=data, **self.locate(selector))

    def downloaded(self, pattern):
        return eventually(lambda: next(self.downloads.glob(pattern), None))

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))


@contextlib.contextmanager
def chromium(folder):
    """Skips the test when there is none."""
    program = shutil.which("chromium")
    if not program:
        pytest.skip("chromium is not on PATH")
    # It reads the protocol from descriptor 3, and writes to 4.
    words = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *FLAGS]
    words += [f"--user-data-dir={folder / 'profile'}", "--no-startup-window"]
    environment = os.environ | {"XDG_CONFIG_HOME": str(folder)}
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        try:
            yield Browser(process, folder / "downloads")
        finally:
            process.stdin.close()  # which ends it
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
