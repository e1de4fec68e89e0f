"""Match a row's images with their places in its messages."""

from typing import Any, cast

from ....common import limits
from ....common.text import counted
from .messages import IMAGE, PARTS, Message, Place, parsed
from .rows import has_value

#: What LLaVA's data, and much other, writes for an image.
_TAG = "<image>"
_OTHER_MEDIA = ("video", "videos", "audio", "audios")


def take_images(messages: list[Message], given: dict[str, Any], *, sees: bool) -> list[Any]:
    """Return a chat's images in order, and leave an `IMAGE` in its messages for each.

    Args:
        messages: The chat.
        given: The row's other columns. Those of images are taken out.
        sees: Whether the model takes images.

    Raises:
        ValueError: They do not match. The message is shown as the reason.
    """
    has_parts = any(PARTS in message for message in messages)
    if not sees:
        has_tags = given.keys() & {"images", "image"} and any(_tags(m) for m in messages)
        if has_parts or has_tags:
            raise ValueError(
                "holds an image, and the model takes none: it is a text model, or lacks the "
                "files of its processor"
            )
        return []
    for name in (name for name in _OTHER_MEDIA if has_value(given.get(name))):
        raise ValueError(f"has the column {name}; only text and images train")
    listed = [image for name in ("images", "image") for image in _listed(given.pop(name, None))]
    named: list[Any] = []
    for message in messages:
        is_markup = not listed and f"</{_TAG[1:]}" in str(message["content"])
        if message["role"] != "assistant" and _tags(message) and not is_markup:
            if has_parts:
                raise ValueError(f"has both {_TAG} and parts of the type image. Keep one form")
            message[PARTS] = [Place()] * _tags(message)
            message["content"] = message["content"].replace(_TAG, IMAGE)
        own = message.pop(PARTS, [])
        if own and message["role"] == "assistant":
            raise ValueError("an answer holds an image, which a model cannot write")
        if isinstance(message["content"], str) and message["content"].count(IMAGE) != len(own):
            raise ValueError("holds U+FDD0, which is no character. Remove it")
        named += own
    if problem := limits.IMAGES.problem(len(named)):
        raise ValueError(f"has too many {problem}")
    # Some rows have each image both in its part and in the column.
    return named if named == listed else _filled(named, listed)


def _filled(named: list[Any], listed: list[Any]) -> list[Any]:
    places = [image for image in named if isinstance(image, Place)]
    if len(places) != len(listed):
        raise ValueError(
            f"has {counted(len(listed), 'image')} in its column images, and "
            f"{counted(len(places), 'placeholder')}. Each needs {_TAG} in a message, or a part "
            "of the type image that names none"
        )
    order = [number if place.at is None else place.at for number, place in enumerate(places)]
    if any(type(at) is not int for at in order) or sorted(order) != [*range(len(order))]:
        raise ValueError("the indexes of its image parts do not name each of its images once")
    chosen = (listed[at] for at in order)
    return [next(chosen) if isinstance(image, Place) else image for image in named]


def _tags(message: Message) -> int:
    return message["content"].count(_TAG) if isinstance(message["content"], str) else 0


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        value = parsed(value, "images")
    return cast("list[Any]", value) if isinstance(value, list) else [value] * has_value(value)
