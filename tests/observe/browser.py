"""Headless Chromium, driven through its DevTools protocol."""

import asyncio
import base64
import itertools
import os
import shutil
from contextlib import asynccontextmanager

import aiohttp
import pytest

from tests.observe.rig import until

LAPTOP, PHONE = (1280, 800), (375, 667)


class Tab:
    def __init__(self, socket):
        self.console = []  # The policy of the page makes any outside request an error here.
        self._socket = socket
        self._ids = itertools.count()

    async def call(self, method, **params):
        await self._socket.send_json({"id": (id := next(self._ids)), "method": method, "params": params})
        while (message := await self._socket.receive_json()).get("id") != id:
            if message.get("method") in ("Runtime.consoleAPICalled", "Runtime.exceptionThrown", "Log.entryAdded"):
                self.console.append(message["params"])
        assert "error" not in message, message
        return message["result"]

    async def open(self, url, size=LAPTOP):
        metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": 1, "mobile": size == PHONE}
        await self.call("Emulation.setDeviceMetricsOverride", screenWidth=size[0], screenHeight=size[1], **metrics)
        await self.run("window.isOld = true")
        await self.call("Page.navigate", url=url)
        await until(lambda: self.run("!window.isOld && !!document.querySelector('.step')"))

    async def run(self, script):
        options = {"returnByValue": True, "awaitPromise": True, "userGesture": True}
        answer = await self.call("Runtime.evaluate", expression=script, **options)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    async def text(self, selector):
        """What is shown there, with single spaces."""
        shown = f"[...document.querySelectorAll({selector!r})].filter((each) => each.checkVisibility())"
        return " ".join((await self.run(f"{shown}.map((each) => each.innerText).join(' ')")).split())

    async def shows(self, selector, words):
        """Waits for the words, and gives all that is shown there."""

        async def found():
            return words in (text := await self.text(selector)) and text

        try:
            return await until(found)
        except TimeoutError:
            raise AssertionError(f"{words!r} is not in {await self.text(selector)!r}") from None

    async def click(self, selector):
        await self.run(f"document.querySelector({selector!r}).click()")

    async def screenshot(self):
        return base64.b64decode((await self.call("Page.captureScreenshot"))["data"])


@asynccontextmanager
async def chromium(folder):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("This test needs Chromium on the PATH.")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", f"--user-data-dir={folder}"),
        *("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--remote-debugging-port=0"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ]
    nowhere = asyncio.subprocess.DEVNULL
    process = await asyncio.create_subprocess_exec(program, *flags, "about:blank", stdout=nowhere, stderr=nowhere)
    try:
        note = folder / "DevToolsActivePort"
        port, _ = await until(lambda: note.exists() and "\n" in (text := note.read_text()) and text.split())
        async with aiohttp.ClientSession() as session:
            async with session.put(f"http://127.0.0.1:{port}/json/new") as reply:
                address = (await reply.json())["webSocketDebuggerUrl"]
            async with session.ws_connect(address, max_msg_size=0) as socket:
                tab = Tab(socket)
                await tab.call("Runtime.enable")
                await tab.call("Log.enable")
                await tab.call("Page.bringToFront")  # Only a page with the focus may copy.
                yield tab
    finally:
        process.terminate()
        await process.wait()
