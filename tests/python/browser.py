"""Headless Chromium, driven over its DevTools pipe so that the tests need no driver."""

import base64
import contextlib
import itertools
import json
import os
import select
import shutil
import subprocess
import time

from conftest import SLOWDOWN

PROGRAMS = ["chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"]
FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--no-sandbox",  # which cannot start as root, or in most containers
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE_SECONDS = 60 * SLOWDOWN


def find_chromium():
    return next(filter(None, map(shutil.which, PROGRAMS)), None)


class Browser:
    def __init__(self, program, profile):
        # Chromium reads commands from descriptor 3 and answers on 4.
        shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        command = [*shell, program, *FLAGS, f"--user-data-dir={profile}"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.ids = itertools.count(1)
        self.unread = b""
        self.events = []

    def call(self, method, session=None, **params):
        command = {"id": next(self.ids), "method": method, "params": params}
        if session:
            command["sessionId"] = session
        self.process.stdin.write(json.dumps(command).encode() + b"\0")
        self.process.stdin.flush()
        while (message := self.receive()).get("id") != command["id"]:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], PATIENCE_SECONDS)[0], "Chromium is silent"
            data = os.read(self.process.stdout.fileno(), 1 << 20)
            assert data, "Chromium has ended"
            self.unread += data
        message, self.unread = self.unread.split(b"\0", 1)
        return json.loads(message)

    @contextlib.contextmanager
    def open(self, url):
        """A tab with storage of its own."""
        context = self.call("Target.createBrowserContext")
        target = self.call("Target.createTarget", url="about:blank", **context)
        try:
            yield Tab(self, self.call("Target.attachToTarget", flatten=True, **target)["sessionId"], url)
        finally:
            self.call("Target.disposeBrowserContext", **context)

    def close(self):
        with self.process:
            try:
                self.process.stdin.close()  # which makes Chromium exit
                self.process.wait(timeout=PATIENCE_SECONDS)
            finally:
                self.process.kill()


class Tab:
    def __init__(self, browser, session, url):
        self.browser = browser
        self.session = session
        for domain in ["Log", "Network", "Runtime"]:
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        self.resize(1200, 800)
        self.call("Page.navigate", url=url)
        self.wait_for("location.protocol === 'http:' && document.readyState === 'complete'")

    def call(self, method, **params):
        return self.browser.call(method, self.session, **params)

    def events(self, method):
        return [
            event["params"]
            for event in self.browser.events
            if event.get("sessionId") == self.session and event.get("method") == method
        ]

    def run(self, script):
        """The value of a JavaScript expression, awaited."""
        answer = self.call("Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def wait_for(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self.run(f"Boolean({condition})"):
            assert time.monotonic() < deadline, f"Never true: {condition}\n{self.text('body')}"
            time.sleep(0.02)

    def text(self, selector):
        return self.run(f"{last(selector)}.innerText")

    def shows(self, selector):
        return self.run(f"{last(selector)}?.checkVisibility() ?? false")

    def click(self, selector):
        """With the mouse, so it fails for what is hidden or covered."""
        self.run(f"{last(selector)}.scrollIntoView({{block: 'nearest'}})")
        box = self.run(f"{last(selector)}.getBoundingClientRect().toJSON()")
        middle = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in ["mousePressed", "mouseReleased"]:
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **middle)

    def type(self, text):
        self.call("Input.insertText", text=text)

    def press(self, key, shift=False):
        code, text = {"Enter": (13, "\r"), "Escape": (27, "")}[key]
        fields = {"key": key, "windowsVirtualKeyCode": code, "modifiers": 8 if shift else 0}
        self.call("Input.dispatchKeyEvent", type="keyDown", text=text, **fields)
        self.call("Input.dispatchKeyEvent", type="keyUp", **fields)

    def resize(self, width, height, scale=1):
        metrics = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **metrics)

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])


def last(selector):
    """JavaScript for the last element that matches."""
    return f"[...document.querySelectorAll({json.dumps(selector)})].at(-1)"
