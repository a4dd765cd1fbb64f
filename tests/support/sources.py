"""Writes folders of frames. Each picture shows its number."""

from PIL import Image

from tests.support.awkward import draw

SIZE = 160, 96


def frames_in(folder, numbers, name="{:06d}.png"):
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        Image.fromarray(draw(number % 1000, SIZE)).save(folder / name.format(number), quality=95)
    return folder
