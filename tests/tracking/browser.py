"""Clicking through pages in headless Chromium, by its DevTools protocol on a pipe."""

import base64
import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tracking.fixtures import chromium

# The innermost visible element that matches and has this text.
_FIND = """((selector, text) => [...document.querySelectorAll(selector)].reverse().find(
    each => each.checkVisibility() && (text === null || each.innerText?.trim() === text)))"""


class Browser:
    def __init__(self, process: subprocess.Popen, downloads: Path):
        self._process, self._session, self._calls = process, {}, 0
        self._call("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(downloads))
        target = self._call("Target.createTarget", url="about:blank")["targetId"]
        self._session = self._call("Target.attachToTarget", targetId=target, flatten=True)
        size = {"width": 1440, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self._call("Emulation.setDeviceMetricsOverride", **size)

    def open(self, address: str):
        self._call("Page.navigate", url=address)

    def value(self, script: str):
        return self._call("Runtime.evaluate", expression=script, returnByValue=True)["result"].get("value")

    def place(self, selector: str, text: str | None = None, scroll: bool = False) -> dict[str, float]:
        """Wait for an element, and give its middle in the window."""
        script = f"""{{
            const found = {_FIND}(...{json.dumps([selector, text])});
            if ({json.dumps(scroll)}) found?.scrollIntoView({{block: "nearest", inline: "nearest"}});
            const box = found?.getBoundingClientRect();
            box && {{x: box.x + box.width / 2, y: box.y + box.height / 2}} }}"""
        last, deadline = None, time.monotonic() + 90
        while not (now := self.value(script)) or now != last:  # until it stands still
            assert time.monotonic() < deadline, f"no {selector} {text}: {self.texts('body')}"
            last = now
            time.sleep(0.5)
        return now

    def sees(self, text: str, selector: str = "body *") -> bool:
        """Whether it is there without scrolling."""
        place = self.place(selector, text)
        return place["x"] < 1440 and place["y"] < 900

    def texts(self, selector: str) -> list[str]:
        return self.value(
            f"[...document.querySelectorAll({json.dumps(selector)})].map(e => e.innerText.trim())"
        )

    def click(self, selector: str, text: str | None = None):
        place = self.place(selector, text, scroll=True)
        for kind in ("mousePressed", "mouseReleased"):
            self._call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)

    def screenshot(self, path: Path):
        path.write_bytes(base64.b64decode(self._call("Page.captureScreenshot")["data"]))

    def _call(self, method: str, **params):
        self._calls += 1
        message = {"id": self._calls, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while True:
            reply = json.loads(b"".join(iter(self._byte, b"\0")))
            if reply.get("id") == self._calls:
                assert "result" in reply, reply
                return reply["result"]

    def _byte(self) -> bytes:
        byte = self._process.stdout.read(1)
        assert byte, "Chromium has ended"
        return byte


@contextmanager
def new_browser(folder: Path) -> Iterator[Browser]:
    """With an empty profile. Downloads go to `folder`."""
    # Chromium reads descriptor 3 and writes 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >&2', "sh", *chromium(folder / "profile")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, "--remote-debugging-pipe"], **pipes) as process:
        try:
            yield Browser(process, folder)
        finally:
            process.terminate()
