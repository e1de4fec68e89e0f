"""A real browser, for pages on this machine."""

import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver

_QUIET = ("headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync")
_OFFLINE = ("disable-background-networking", "disable-component-update")


@contextmanager
def chromium(width=1400, height=1000, *, dark=False):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in (*_QUIET, *_OFFLINE, *["no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as page:
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        page.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [scheme]})
        yield page


def text_of(page):
    return page.execute_script("return document.body.innerText")
