"""From a row's reference to an image's bytes, and from those to a picture.

What cannot be used raises `ValueError`, whose message is shown as the reason.
"""

import base64
import binascii
import warnings
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote, urlsplit

from ....common import limits
from ....common.errors import outage

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
SUFFIXES = (".jpg", ".jfif", ".tif", *(f".{name.lower()}" for name in _FORMATS))
_SECONDS = 30
_ORIENTATION = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


class Content(NamedTuple):
    """An image's bytes, and the file that holds just them, if one does."""

    data: bytes
    name: str
    path: Path | None = None
    modified: int = 0


@dataclass(frozen=True)
class Finder:
    """Follows references.

    Attributes:
        root: Where relative paths start, if not at the data file.
        fetches: Whether an address may be fetched.
    """

    root: Path | None = None
    fetches: bool = False

    def content(self, reference: Any, where: str) -> Content:
        """Read a path, an address, bytes, or the object in which `datasets` has one of them."""
        match reference:
            case bytes(data) | {"bytes": bytes(data)}:
                return _limited(Content(data, "an image in the row"))
            case {"url": inner} | {"path": inner}:
                return self.content(inner, where)
            case str() if reference.startswith("data:"):
                return self.content(_unpacked(reference), where)
            case str() if reference.lower().startswith(("http://", "https://")):
                return self._fetched(reference)
            case str() if reference.strip():
                text = reference.strip()
                text = unquote(urlsplit(text).path) if text.startswith("file://") else text
                return _read(self.root or Path(where).parent, text)
            case _:
                raise ValueError(f"an image is {reference!r:.40}, and not a path or bytes")

    def _fetched(self, address: str) -> Content:
        import httpx

        parts = urlsplit(address)
        # The rest may hold a password or a signature.
        name = f"the image {parts.scheme}://{parts.hostname}{parts.path:.200}"
        if not self.fetches:
            raise ValueError(f"{name} is an address. Download it, or set data.fetch_images=true")
        data = bytearray()
        try:
            with httpx.stream("GET", address, follow_redirects=True, timeout=_SECONDS) as response:
                if not response.is_success:
                    raise ValueError(f"{name} cannot be fetched: status {response.status_code}")
                for block in response.iter_bytes():
                    data += block
                    if len(data) > limits.IMAGE_BYTES.most:
                        break
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ValueError(f"{name} cannot be fetched: {type(error).__name__}") from error
        return _limited(Content(bytes(data), name))


def _unpacked(address: str) -> bytes:
    try:
        return base64.b64decode(address.partition(";base64,")[2])
    except binascii.Error as error:
        raise ValueError(f"an image's data: address is not base64: {error}") from error


def _read(root: Path, text: str) -> Content:
    path = root / Path(text).expanduser()
    try:
        if not path.exists():  # As a list that was made on Windows has it.
            path = root / Path(text.replace("\\", "/")).expanduser()
        if not path.is_file():
            raise ValueError(
                f"the image {path!s:.300} is not a file. Correct it, or say with data.image_root "
                "where relative paths start"
            )
        with path.open("rb") as file:
            modified, data = path.stat().st_mtime_ns, file.read(limits.IMAGE_BYTES.most + 1)
    except OSError as error:
        if failure := outage(error):
            raise failure from error
        raise ValueError(f"the image {path!s:.300} cannot be read: {error.strerror}") from error
    return _limited(Content(data, f"the image {path}", path.absolute(), modified))


def _limited(content: Content) -> Content:
    if problem := limits.IMAGE_BYTES.problem(len(content.data)):
        raise ValueError(f"{content.name} has too many {problem}")
    return content


def decoded(content: Content) -> "Image":
    """Return the picture as a viewer shows it: upright, in RGB, and on white where it is clear."""
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            opened = Image.open(BytesIO(content.data), formats=_FORMATS)
            if opened.width * opened.height > limits.IMAGE_PIXELS.most:
                raise Image.DecompressionBombError
            opened.load()
            # Pillow's own function also rewrites the other tags, and fails on a mistyped one.
            turn = _TURNS.get(opened.getexif().get(_ORIENTATION, 1))
            picture = opened.transpose(Image.Transpose[turn]) if turn else opened
    except Image.DecompressionBombError:
        problem = limits.IMAGE_PIXELS.problem(limits.IMAGE_PIXELS.most + 1)
        raise ValueError(f"{content.name} has too many {problem}") from None
    except Image.UnidentifiedImageError:
        raise ValueError(f"{content.name} is none of {', '.join(_FORMATS)}") from None
    except MemoryError:
        raise
    except Exception as error:  # Each decoder has its own.
        raise ValueError(f"{content.name} is broken: {error}") from error
    if picture.mode in ("I", "F"):
        raise ValueError(
            f"{content.name} holds 32-bit numbers of no known range. Save it in 8 bits"
        )
    if picture.mode.startswith("I;16"):  # Pillow would clip it to white.
        picture = picture.convert("I").point(lambda value: value / 257)
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")
