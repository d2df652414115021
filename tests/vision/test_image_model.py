"""ImageModel on a released file. tests/transformers holds it against the pipelines."""

import struct
import subprocess
import sys
import weakref
import zlib

import numpy as np
import pytest

import fbmodel
from fbmodel import ValidationError
from tests.support import ROOT, optional
from tests.vision.pictures import Image, encoded, noise, of_every_kind, opened

optional("onnxruntime")
ImageModel = optional("fbmodel.vision").ImageModel
GOLDEN = ROOT / "tests/golden/v1-built-images.fbm"


@pytest.fixture(scope="module")
def model():
    return ImageModel(GOLDEN)


def edited(**metadata):
    built = fbmodel.load(GOLDEN).model
    return built.replace(metadata={k: v for k, v in {**built.metadata, **metadata}.items() if v is not None})


def claiming(width, height):
    """A PNG of that size, which fails if it is decoded."""
    file = encoded(noise(4, 4))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:45]


def test_the_released_file_answers_as_its_checkpoints_pipeline_did(model):
    fbmodel.verify(GOLDEN)
    pictures = Image.radial_gradient("L").crop((0, 0, 200, 90)), Image.new("RGB", (5, 9), "red")
    first, second = model.classify(map(encoded, pictures))
    assert first == pytest.approx({"cat": 0.785271, "dog": 0.125758, "bird": 0.088971}, abs=1e-5)
    assert second == pytest.approx({"dog": 0.496249, "cat": 0.357359, "bird": 0.146392}, abs=1e-5)
    assert list(second) == ["dog", "cat", "bird"]


def test_paths_bytes_and_images_are_alike_and_an_image_is_left_as_it_was(model, tmp_path):
    for file in of_every_kind(noise(31, 22)).values():
        (path := tmp_path / "picture").write_bytes(file)
        [expected], image = model.classify(file), opened(file)
        for answer in model.classify([path, str(path), bytearray(file), memoryview(file), image, image]):
            assert answer == pytest.approx(expected, abs=1e-5)
        assert (image.size, image.mode) == ((31, 22), opened(file).mode)
    assert model.classify([]) == []


def test_any_number_of_pictures_are_held_one_at_a_time_and_run_in_small_batches(monkeypatch):
    model, alive, batches = ImageModel(GOLDEN), [], []
    run = model._network.run
    monkeypatch.setattr(model._network, "run", lambda x: batches.append(len(x["pixel_values"])) or run(x))

    def pictures():
        for n in range(70):
            assert sum(reference() is not None for reference in alive) <= 2
            alive.append(weakref.ref(image := noise(10 + n, 20)))
            yield image

    answers = model.classify(pictures())
    assert batches == [32, 32, 6]
    assert answers[69] == pytest.approx(model.classify(noise(79, 20))[0], abs=1e-5)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("size", "message"),
    [
        ((8192, 8193), "picture 1 has 8,192 by 8,193 pixels, and the limit is 67,108,864"),
        ((10_000, 10_000), "the limit is 67,108,864"),
        ((60_000, 60_000), "the limit is 67,108,864"),
        ((100, 65_536), "65,535 on a side"),
        ((1, 60_000), "resizing would make more than 16,777,216"),
        ((60_000, 1), "resizing would make more than 16,777,216"),
        ((8192, 8192), "cannot be decoded"),
    ],
)
def test_a_picture_past_a_limit_is_refused_before_it_is_decoded(model, size, message):
    for picture in [claiming(*size)] + ([opened(claiming(*size))] if max(size) < 9000 else []):
        with pytest.raises(ValidationError, match=message):
            model.classify([noise(4, 4), picture])


def test_a_jpeg_of_endless_scans_is_refused(model):
    file = encoded(noise(16, 16), "JPEG", progressive=True)
    last_scan = file[file.rindex(b"\xff\xda") : -2]
    with pytest.raises(ValidationError, match="more than 100 scans"):
        model.classify(file[:-2] + last_scan * 100 + file[-2:])


@pytest.mark.parametrize("kind", ["EPS", "TIFF", "ICO", "PPM"])
def test_other_formats_are_not_decoded_whatever_their_name(model, kind, tmp_path):
    (path := tmp_path / "picture.png").write_bytes(encoded(noise(32, 32), kind))
    with pytest.raises(ValidationError, match=r"picture\.png: is no JPEG, PNG, GIF, BMP or WebP file"):
        model.classify(path)


def test_a_damaged_file_gives_an_answer_or_a_clear_error(model):
    random, refusals = np.random.default_rng(0), 0
    for file in of_every_kind(noise(9, 7)).values():
        changed = np.frombuffer(file, np.uint8).copy()
        changed[random.integers(40, len(file), 3)] ^= 0x55
        for damaged in (file[:20], file[: len(file) // 2], changed.tobytes()):
            try:
                assert len(model.classify(damaged)[0]) == 3
            except ValidationError:
                refusals += 1
    assert refusals >= 28


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ("http://127.0.0.1:1/cat.png", ValidationError, "is a URL, and none is fetched"),
        ("no-such-picture.png", FileNotFoundError, "no-such-picture"),
        (b"", ValidationError, "picture 0 is no JPEG"),
        ([0], ValidationError, "picture 0 is int"),
        (None, ValidationError, "not NoneType"),
        (np.zeros((8, 8, 3), np.uint8), ValidationError, "not ndarray"),
        (Image.new("RGB", (0, 3)), ValidationError, "has no pixels"),
    ],
)
def test_what_is_no_picture(model, given, error, message):
    with pytest.raises(error, match=message):
        model.classify(given)


def test_of_two_classes_with_one_name_the_likelier_counts(model):
    [plain], [twice] = (m.classify(noise(9, 9)) for m in (model, ImageModel(edited(labels=["a", "a", "a"]))))
    assert twice == {"a": max(plain.values())}


def test_files_and_calls_that_do_not_fit(model):
    with pytest.raises(ValidationError, match="cannot embed; use classify"):
        model.embed(noise(4, 4))
    with pytest.raises(ValidationError, match="has 3 classes, and 1 labels"):
        ImageModel(edited(labels=["a"])).classify(noise(4, 4))
    with pytest.raises(ValidationError, match="build it again with `fbmodel build`, from this file"):
        ImageModel(edited(**{"image.preprocessing": None}))
    steps = fbmodel.load(GOLDEN).metadata["image.preprocessing"]
    for key, value in [
        ("size", [10**5, 10**5]),
        ("resample", 3),
        ("crops", [16]),
        ("scale", [1]),
        ("new", 1),
    ]:
        with pytest.raises(ValidationError, match=f"no usable '{key}'"):
            ImageModel(edited(**{"image.preprocessing": steps | {key: value}}))


def test_it_needs_neither_torch_nor_the_extra_for_text():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'tokenizers', 'jinja2']));"
        "from fbmodel.vision import ImageModel;"
        "print(*ImageModel(sys.argv[1]).classify(sys.stdin.buffer.read())[0])"
    )
    red = encoded(Image.new("RGB", (5, 9), "red"))
    printed = subprocess.check_output([sys.executable, "-c", script, GOLDEN], input=red)
    assert printed.split() == [b"dog", b"cat", b"bird"]
