"""Reads what the dashboard has drawn."""

import numpy as np
from playwright.sync_api import expect

FAULT_COLOUR = {"light": [209, 64, 12], "dark": [255, 138, 76]}


def pixels(canvas):
    """Height × width × RGB of a canvas."""
    width, data = canvas.evaluate(
        """(c) => [c.width, new TextDecoder("latin1").decode(c.getContext("2d")
          .getImageData(0, 0, c.width, c.height).data.reduce((hex, byte, i) => {
            hex[2 * i] = 65 + (byte >> 4); hex[2 * i + 1] = 65 + (byte & 15); return hex;
          }, new Uint8Array(8 * c.width * c.height)))]"""
    )
    halves = np.frombuffer(data.encode(), np.uint8).astype(int) - 65
    return (halves[::2] * 16 + halves[1::2]).reshape(-1, width, 4)[..., :3]


def heat(tab):
    tab.settle()
    return pixels(tab.frame.locator(".plot canvas").first)


def fault_box(tab, theme="light"):
    """Left, right, top and bottom of the pixels at fault, as shares of the heat map."""
    at_fault = (heat(tab) == FAULT_COLOUR[theme]).all(axis=-1)
    down, across = np.nonzero(at_fault)
    height, width = at_fault.shape
    return across.min() / width, across.max() / width, down.min() / height, down.max() / height


def point(tab, across, down, place=0):
    box = tab.frame.locator(".plot").nth(place).bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def expect_choice(tab, layer, step):
    expect(tab.frame.locator("#layer-name")).to_have_text(layer)
    expect(tab.frame.locator("#step")).to_have_text(f"step {step}")
    tab.settle()
