"""Decoding an image into what a viewer shows: upright, in sRGB, on white. Its size is checked before any decoding."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageCms

from slicewise_server import limits
from slicewise_server.errors import BadRequestError
from slicewise_server.tasks import media

pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM")
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Floats and 32-bit integers do not say which value is white. Programs use one of these.
_USUAL_WHITES = (1, 2**8 - 1, 2**16 - 1)
# Resizing and sharpening leave values past black and white, by up to this share of the range.
_OVERSHOOT = 0.25


class EncodedImage:
    """An image file whose header has been read and checked."""

    def __init__(self, name: str, value: bytes) -> None:
        self._name = name
        self._file = media.content(name, value)
        with self._opened() as image:
            # A JPEG's further pictures are previews, gain maps or a second eye's view.
            self.has_more_frames = image.format != "MPO" and bool(getattr(image, "is_animated", False))

    def require_one_frame(self) -> None:
        if self.has_more_frames:
            raise BadRequestError(
                f"input {self._name!r} has several frames or pages, the model takes one, and truncate is false"
            )

    def decode(self) -> Image.Image:
        """The first frame, in RGB."""
        with self._opened() as image:
            if image.info.get("default_image"):  # An animated PNG's stand-in for programs that cannot play it.
                image.seek(1)
            image.load()
            turn = _turn(image)
            shown = _on_white(_in_8_bits(image), image.info.get("icc_profile"))
        shown.info = {}  # transformers would turn it a second time.
        return shown if turn is None else shown.transpose(turn)

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        subject = f"input {self._name!r}"
        too_large = f"{subject} may have at most {limits.MAX_IMAGE_PIXELS:,} pixels"
        try:
            image = Image.open(self._file, formats=_FORMATS)
            if image.width * image.height > limits.MAX_IMAGE_PIXELS:
                raise BadRequestError(too_large)
            # Scaling the short side up to the model's size would make the long side enormous.
            if max(image.size) > limits.MAX_IMAGE_ASPECT * min(image.size):
                raise BadRequestError(f"{subject} may be at most {limits.MAX_IMAGE_ASPECT} times as long as wide")
            yield image
        except Image.DecompressionBombError:
            raise BadRequestError(too_large) from None
        except (BadRequestError, MemoryError):
            raise
        except Exception:  # Pillow has no one kind of error for a damaged file.
            raise BadRequestError(f"{subject} is not a whole image in {', '.join(_FORMATS)}") from None


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Viewers show an image whose EXIF is damaged, where Pillow's `exif_transpose` fails."""
    try:
        return _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):
        return None


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion makes every grey above 255 white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.array(image, np.float32)
    values[~np.isfinite(values)] = 0
    is_transparent = values == image.info.get("transparency", np.nan)
    black, white = _black_and_white(image, float(values.min()), float(values.max()))
    values *= 255 / (white - black)
    values -= 255 * black / (white - black)
    values[is_transparent] = 255
    return Image.fromarray(values.clip(0, 255, out=values).round(out=values).astype(np.uint8))


def _black_and_white(image: Image.Image, darkest: float, brightest: float) -> tuple[float, float]:
    if image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I"):
        tags = getattr(image, "tag_v2", {})
        most = 2 ** tags.get(ExifTags.Base.BitsPerSample, [16])[0] - 1
        is_zero_white = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
        return (most, 0) if is_zero_white else (0, most)
    for white in _USUAL_WHITES:
        if -_OVERSHOOT * white <= darkest and brightest <= (1 + _OVERSHOOT) * white:
            return 0, white
        if darkest < -_OVERSHOOT * brightest:
            break
    return (darkest, brightest) if darkest < brightest else (0, brightest)


def _on_white(image: Image.Image, profile: bytes | None) -> Image.Image:
    if not image.has_transparency_data:
        return _in_srgb(image, profile)
    layers = image.convert("RGBA")
    colours = layers.convert("L" if Image.getmodebase(image.mode) == "L" else "RGB")
    paper = Image.new("RGB", image.size, "white")
    paper.paste(_in_srgb(colours, profile), mask=layers.getchannel("A"))
    return paper


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """As in a viewer, a profile that is damaged, or is for other channels, is passed over."""
    if profile:
        with suppress(ImageCms.PyCMSError, OSError):
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            # From one copy of sRGB to another only the rounding would change.
            if not ImageCms.getProfileDescription(source).startswith("sRGB IEC61966"):
                colours = image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")
                target = ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(colours, source, target, outputMode="RGB") or image
    return image.convert("RGB")
