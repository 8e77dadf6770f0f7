"""Jobs for real worker processes, which import this module and so need it to be light."""

import ctypes
import os
import time

import numpy as np
from PIL import Image

from tectum.models.resizing import resize
from tectum.runtime.shared_arrays import shared_array


def report_and_wait(name, link):
    """It ends when the test answers."""
    link.ask(name)
    return os.getpid()


def allocate(nbytes, link):
    link.ask("attempt")
    return len(bytes(nbytes))


def share(mebibytes, link):
    """A shared array whose every mebibyte holds its own number, and a part of it."""
    link.ask("attempt")
    pieces = (np.full(2**20, number, np.uint8) for number in range(mebibytes))
    whole = shared_array((mebibytes, 2**20), pieces)
    return whole, whole[1:3]


def fill_image(nbytes, link):
    resize([Image.new("RGB", (1024, nbytes // 4096), "red")], (1, 1), Image.Resampling.BILINEAR)
    return os.getpid()


def crash(link):
    ctypes.string_at(0)


def spin(link):
    link.ask(os.getpid())
    while True:
        pass


def compute(seconds, link):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass


def block(link):
    time.sleep(10**6)
