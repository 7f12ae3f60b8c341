"""Decoded pixels, their orientation, and the limit on their number."""

from typing import NamedTuple, Protocol

from PIL import Image

from feedline.tree.dtype_names import Array

# For each EXIF orientation: whether the stored axes are swapped, and then whether x and y are reversed.
_ORIENTATIONS = {
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}
# A decoder's reduction is a poorer filter, so it leaves this factor, and this many pixels a side, to the resizing.
_MIN_RESIZE_FACTOR, _MIN_REDUCED_SIDE = 2, 128


class Pixels(NamedTuple):
    """An upright `[height, width, 3]` array. The image's point `(x, y)` is at `origin + (x, y) / reduction`."""

    array: Array
    reduction: int = 1
    origin: tuple[float, float] = (0, 0)


class EncodedImage(Protocol):
    """An image of which only the header has been read."""

    # The width and the height of the upright image.
    size: tuple[int, int]

    def decode_pixels(self, max_reduction: float = 1, row_count: int | None = None) -> Pixels:
        """The result may be smaller by a factor of up to `max_reduction`, and may end after `row_count` image rows."""


def get_max_reduction(size: tuple[int, int], output_size: tuple[int, int]) -> float:
    return min(side / max(_MIN_RESIZE_FACTOR * output, _MIN_REDUCED_SIDE) for side, output in zip(size, output_size))


def check_pixel_count(width: int, height: int) -> None:
    """The limit is the one at which Pillow refuses a file, so one setting governs every decoder."""
    if Image.MAX_IMAGE_PIXELS is not None and width * height > 2 * Image.MAX_IMAGE_PIXELS:
        raise ValueError(
            f"the image has {width}x{height} pixels, above the limit of {2 * Image.MAX_IMAGE_PIXELS} pixels, "
            "which is twice PIL.Image.MAX_IMAGE_PIXELS"
        )


def orient_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if orientation >= 5 else size


def orient_pixels(array: Array, reduction: int, size: tuple[int, int], orientation: int) -> Pixels:
    """Return an upright view of the stored `array`, for an image whose upright size is `size`."""
    if orientation not in _ORIENTATIONS:
        return Pixels(array, reduction)
    swaps_axes, reverses_x, reverses_y = _ORIENTATIONS[orientation]
    array = (array.swapaxes(0, 1) if swaps_axes else array)[:: -1 if reverses_y else 1, :: -1 if reverses_x else 1]
    # A reduced size is rounded up, and a reversal moves the excess to the start of the axis.
    origin = reverses_x * (array.shape[1] - size[0] / reduction), reverses_y * (array.shape[0] - size[1] / reduction)
    return Pixels(array, reduction, origin)
