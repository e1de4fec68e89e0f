"""Chats with images, in the forms that people have, and what is said of bad ones."""

import base64
import http.server
import json
import os
import struct
import threading
from functools import partial
from io import BytesIO

import datasets
import numpy as np
import pytest
import transformers
from PIL import Image
from workbench import profile_of, write_lines

from megaferry.bridge.hf import hub
from megaferry.common import limits
from megaferry.profiles import InputError
from megaferry.training.data.batches import IGNORED, Batches
from megaferry.training.data.images.loader import Loader
from megaferry.training.data.images.reading import Content, decoded
from megaferry.training.data.reading.forms import Fields, Form
from megaferry.training.data.sources import prepare_data
from megaferry.training.data.vocabulary import Vocabulary
from megaferry.training.planning.inspection import inspect_data
from tiny_vision import IMAGE, TOKENS, VISION, picture, tiny_processor, tiny_vision_config

SFT = {"train.recipe": "sft", "train.seq_len": 256}


def save_assets(folder, kind):
    (config := tiny_vision_config(kind)).save_pretrained(folder)
    tiny_processor(kind, config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_assets(tmp_path_factory.mktemp("model"), "qwen2_vl")


@pytest.fixture
def folder(tmp_path):
    picture(1).save(tmp_path / "a.png")
    picture(2, 16, 32).save(tmp_path / "b.png")
    return tmp_path


def prepared(model, path, **settings):
    profile = profile_of(SFT | {"data.path": path} | settings)
    return prepare_data(profile, Vocabulary(hub.read_assets(model), len(TOKENS), profile))


def first_batch(data, length=256):
    return Batches(data.training, size=1, length=length, seed=0).at(1)


def chat(content, answer="Two.", **more):
    turns = {"user": content, "assistant": answer}
    return {"messages": [{"role": role, "content": said} for role, said in turns.items()], **more}


def parts(first, second):
    return [first, {"type": "text", "text": " and "}, second, {"type": "text", "text": "?"}]


def named(key, first="a.png", second="b.png"):
    return chat(parts({"type": "image", key: first}, {"type": "image", key: second}))


def inline(path):
    address = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    return {"type": "image_url", "image_url": {"url": address}}


TAGS, BOTH = "<image> and <image>?", ["a.png", "b.png"]


def test_every_form_gives_the_same_tokens_and_pixels(model, folder):
    sharegpt = [{"from": "human", "value": TAGS}, {"from": "gpt", "value": "Two."}]
    forms = [
        *map(named, ("image", "path", "url")),
        named("image", (folder / "a.png").as_uri(), ".\\b.png"),
        chat(TAGS, images=BOTH),
        chat(parts({"type": "image"}, {"type": "image"}), images=BOTH),
        chat(parts(inline(folder / "a.png"), inline(folder / "b.png"))),
        chat(parts(*({"type": "image", "index": n} for n in (1, 0))), images=BOTH[::-1]),
        named("image") | {"images": BOTH},
        {"conversations": sharegpt, "image": BOTH},
        {"prompt": TAGS, "completion": "Two.", "Images": BOTH},
    ]
    paths = [write_lines(folder / f"{n}.jsonl", [row]) for n, row in enumerate(forms)]
    (folder / "t.csv").write_text(f'prompt;completion;images\n{TAGS};Two.;"[""a.png"",""b.png""]"')
    embedded = [{"bytes": (folder / name).read_bytes(), "path": "gone.png"} for name in BOTH]
    table = datasets.Dataset.from_list([chat(TAGS, images=embedded)])
    table.cast_column("images", datasets.List(datasets.Image())).to_parquet(folder / "t.parquet")
    found = [prepared(model, path) for path in (*paths, folder / "t.csv", folder / "t.parquet")]
    (elsewhere := folder / "rows").mkdir()
    moved = write_lines(elsewhere / "c.jsonl", [chat(TAGS, photos=BOTH)])
    found.append(
        prepared(model, moved, **{"data.image_root": folder, "data.columns.images": "photos"})
    )
    assert len({data.digest() for data in found}) == 1
    assert not any(data.warnings for data in found)
    for data in (found[0], found[-2]):
        stored = [image.stored.read().data for image in first_batch(data).images]
        assert stored == [(folder / name).read_bytes() for name in BOTH]


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(k, marks=[pytest.mark.slow] * (k not in ("gemma3", "minicpmv4_6")))
        for k in VISION
    ],
)
def test_the_tokens_are_those_of_the_processor(kind, folder):
    model = save_assets(folder / "model", kind)
    row = named("image", str(folder / "a.png"), str(folder / "b.png"))
    batch = first_batch(prepared(model, write_lines(folder / "c.jsonl", [row])))
    row["messages"][1]["content"] = [{"type": "text", "text": "Two."}]
    processor = transformers.AutoProcessor.from_pretrained(model)
    (expected,) = processor.apply_chat_template(
        row["messages"], tokenize=True, add_special_tokens=False
    )
    assert batch.inputs[0, : len(expected) - 1].tolist() == [*map(int, expected[:-1])]
    assert processor.decode(batch.labels[batch.labels != IGNORED]) == "Two.</s>"


def test_image_tokens_are_never_learned_and_never_cut_in_half(model, folder):
    path = write_lines(folder / "c.jsonl", [named("image")])
    whole = first_batch(prepared(model, path, **{"train.recipe": "pretrain"}))
    assert IMAGE not in whole.labels
    assert TOKENS["?"] in whole.labels
    second = whole.images[1]
    for length in (second.start, second.start + 1, second.stop - 1, second.stop):
        data = prepared(model, path, **{"train.recipe": "pretrain", "train.seq_len": length})
        batch = first_batch(data, length)
        assert len(batch.images) == 1 + (length == second.stop)
        assert (batch.inputs == IMAGE).sum() == sum(i.stop - i.start for i in batch.images)


def saved(image, **options):
    image.save(file := BytesIO(), **options)
    return np.asarray(decoded(Content(file.getvalue(), "it")), int)


def test_photos_as_people_have_them_look_as_in_a_viewer():
    upright = picture(3).resize((3, 2)).resize((48, 32), Image.Resampling.BILINEAR)
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = saved(
        upright.transpose(Image.Transpose.ROTATE_90), format="JPEG", exif=exif, quality=98
    )
    for found in (turned, saved(upright.convert("CMYK"), format="JPEG", quality=98)):
        assert np.abs(found - np.asarray(upright)).max() < 12
    assert (saved(Image.new("L", (2, 2), 77), format="PNG") == 77).all()
    assert (saved(Image.new("I;16", (2, 2), 77 * 257), format="PNG") == 77).all()
    assert (
        saved(Image.new("RGBA", (2, 2), (0, 0, 0, 0)), format="WEBP", lossless=True) == 255
    ).all()
    assert (saved(Image.new("P", (2, 2)), format="GIF", transparency=0) == 255).all()


BAD = {
    "gone.png is not a file": named("image", "gone.png"),
    "cut.png is broken": named("image", "cut.png"),
    "c.jsonl is none of JPEG": named("image", "c.jsonl"),
    "huge.png has too many pixels": named("image", "huge.png"),
    "has 1 image in its column images, and 2 placeholders": chat(TAGS, images=["a.png"]),
    "has 2 images in its column images, and 0 placeholders": chat("Hi", images=BOTH),
    "has 0 images in its column images, and 2 placeholders": chat(TAGS),
    "the image http://127.0.0.1/a.png is an address": named(
        "url", "http://me:pw@127.0.0.1/a.png?s=1"
    ),
    "an answer holds an image": chat("Hi", [{"type": "image", "image": "a.png"}]),
    "is video; only text and images": chat([{"type": "video", "video": "a.mp4"}]),
    "has the column audios": chat("Hi", audios=["a.wav"]),
    "max_pixels cannot be set for it alone": chat(
        [{"type": "image", "image": "a.png", "max_pixels": 9}]
    ),
    "a text part names an image": chat([{"type": "text", "text": "Hi", "image": "a.png"}]),
    "has both <image> and parts": chat([{"type": "image", "image": "a.png"}, "<image>"]),
    "do not name each of its images once": chat([{"type": "image", "index": 1}], images=["a.png"]),
    "float.tif holds 32-bit numbers": named("image", "float.tif"),
    "an image is 7": chat("<image>", images=[7]),
    "the processor refuses its images (1 x 300": named("image", "thin.png"),
    "holds the token that stands for an image": chat("Hi", "<image>"),
    "too many images in a chat": chat("<image>" * 1001, images=["a.png"] * 1001),
}


def test_each_bad_row_is_named_by_file_and_line(model, folder):
    (folder / "cut.png").write_bytes((folder / "a.png").read_bytes()[:200])
    Image.new("1", (1 << 14, 1 + (limits.IMAGE_PIXELS.most >> 14))).save(folder / "huge.png")
    Image.new("F", (16, 16), 0.5).save(folder / "float.tif")
    picture(4, 1, 300).save(folder / "thin.png")
    with pytest.raises(InputError) as raised:
        prepared(model, path := write_lines(folder / "c.jsonl", BAD.values()))
    for line, (cause, problem) in enumerate(zip(BAD, raised.value.problems, strict=True), 1):
        assert problem.startswith(f"{path}:{line}: ")
        assert cause in problem


def test_a_text_model_refuses_images(model, folder):
    with pytest.raises(InputError, match=r"c\.jsonl:1: holds an image, and the model takes none"):
        prepared(
            model,
            write_lines(folder / "c.jsonl", [chat(TAGS, images=BOTH)]),
            **{"convert.text_only": True},
        )


def test_a_template_that_drops_images_is_refused(model, folder):
    blind = (model / "chat_template.jinja").read_text().replace("<image>", "")
    (folder / "blind.jinja").write_text(blind)
    with pytest.raises(InputError, match="<image> 0 times for 2 images"):
        prepared(
            model,
            write_lines(folder / "c.jsonl", [named("image")]),
            **{"data.chat_template": folder / "blind.jinja"},
        )


def test_an_address_is_fetched_only_if_that_is_allowed(model, folder):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        row = named("url", f"http://127.0.0.1:{server.server_port}/a.png")
        path = write_lines(folder / "c.jsonl", [row])
        with pytest.raises(InputError, match=r"data\.fetch_images=true"):
            prepared(model, path)
        assert not asked
        fetched = prepared(model, path, **{"data.fetch_images": True})
        server.shutdown()
    assert asked == ["/a.png"]
    assert fetched.digest() == prepared(model, write_lines(path, [named("image")])).digest()


def test_a_changed_image_is_noticed_and_a_new_time_changes_nothing(model, folder):
    before = prepared(model, path := write_lines(folder / "c.jsonl", [named("image")]))
    image = first_batch(before).images[0].stored
    os.utime(folder / "a.png", (1, 1))
    assert prepared(model, path).digest() == before.digest()
    picture(9).save(folder / "a.png")
    with pytest.raises(InputError, match=r"a\.png has changed"):
        image.read()
    assert prepared(model, path).digest() != before.digest()


def test_options_change_the_processor_that_is_exported(model, folder):
    path, size = (
        write_lines(folder / "c.jsonl", [named("image")]),
        {"shortest_edge": 64, "longest_edge": 128},
    )
    profile = profile_of(SFT | {"data.path": path, "data.image_options.size": size})
    words = Vocabulary(hub.read_assets(model), len(TOKENS), profile)
    assert json.loads(words.assets["processor_config.json"])["image_processor"]["size"] == size
    assert max(i.stop - i.start for i in first_batch(prepare_data(profile, words)).images) == 2
    with pytest.raises(InputError, match=r"no setting max_pixel\b"):
        prepared(model, path, **{"data.image_options.max_pixel": 5})


def test_an_option_takes_effect_or_is_refused(folder):
    path, model = (
        write_lines(folder / "c.jsonl", [named("image")]),
        save_assets(folder / "m", "qwen2_vl"),
    )
    # As Qwen's are published.
    entries = json.loads((file := model / "processor_config.json").read_text())
    entries["image_processor"] |= {"min_pixels": 64, "max_pixels": 4096}
    file.write_text(json.dumps(entries))
    found = first_batch(prepared(model, path, **{"data.image_options.size.longest_edge": 128}))
    assert max(image.stop - image.start for image in found.images) == 2
    with pytest.raises(InputError, match="fails with data"):
        prepared(model, path, **{"data.image_options.max_pixels": "512*28*28"})
    with pytest.raises(InputError, match="sets crop_to_patches by itself"):
        prepared(
            save_assets(folder / "i", "internvl"),
            path,
            **{"data.image_options.crop_to_patches": False},
        )


def test_a_photo_with_a_mistyped_tag_is_still_turned():
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0)
    exif = b"Exif\0\0II*\0\x08\0\0\0" + tags
    assert saved(picture(1), format="JPEG", exif=exif).shape == (24, 16, 3)


def test_markup_is_text_where_the_tag_is_no_token(folder):
    sample = Form({}, False, sees=True).sample_of(chat("<image>a</image>"), Fields(set(), set()))
    assert (sample.messages[0]["content"], sample.images) == ("<image>a</image>", ())


def test_a_tower_learns_only_from_images_that_are_trained_on(model, folder):
    seen, plain = (
        write_lines(folder / f"{n}.jsonl", [row])
        for n, row in enumerate([named("image"), chat("Hi")])
    )
    assert prepared(model, seen).trains_on_images
    found = prepared(model, plain, **{"data.validation": seen})
    assert (found.has_images, found.trains_on_images) == (True, False)


def test_stored_runs_know_a_tokenizer_without_the_processor(model):
    assets = hub.read_assets(model)
    earlier = {name: assets[name] for name in assets if name != "processor_config.json"}
    assert (
        len({Vocabulary(files, len(TOKENS), profile_of({})).digest for files in (assets, earlier)})
        == 1
    )


def test_images_are_decoded_on_other_threads_before_they_are_asked_for(model, folder, monkeypatch):
    batch = first_batch(prepared(model, write_lines(folder / "c.jsonl", [named("image")])))
    began, loader = threading.Event(), Loader(model)

    def decode(content):
        assert threading.current_thread() is not threading.main_thread()
        began.set()
        return decoded(content)

    monkeypatch.setattr("megaferry.training.data.images.loader.decoded", decode)
    loader.start([request := ((batch.images[0].stored,),)])
    assert began.wait(60)
    assert loader.take(request)["image_grid_thw"].tolist() == [[1, 4, 6]]


def test_the_data_command_shows_where_they_go(model, folder):
    path = write_lines(folder / "c.jsonl", [named("image"), named("image", "b.png", "a.png")])
    (sample, _) = (found := inspect_data(str(model), profile_of(SFT | {"data.path": path}), 2))[
        "samples"
    ]
    assert "<boi>[a.png: 6 tokens]<eoi> and <boi>[b.png: 8 tokens]<eoi>?" in "".join(
        t for t, _ in sample["compact"]
    )
    assert sample["text"].count("<image>") == 14
    assert (sample["learned"], found["sources"][0]["images"]) == (["Two.</s>"], 4)
