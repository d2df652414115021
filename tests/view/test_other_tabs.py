"""That the Summary, Sizes, Changes and Tensors tabs tell the truth, in Chromium."""

import base64
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

import fbmodel
from tests.support import optional
from tests.tuning import WIDTH, save_pair
from tests.view.test_page import adding, saved

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

TEMPLATE = "{% for m in messages %}\n\t<b>{{ m.content }}</b>\n{% endfor %}"


def contents(page, selector):
    return page.run("return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)", selector)


def test_text_assets_and_chat_templates_can_be_read(page):
    assets = {
        "chat_template.jinja": TEMPLATE.encode(),
        "tokenizer_config.json": json.dumps({"pad": "x" * 70_000, "chat_template": TEMPLATE + "!"}).encode(),
        "README.md": b"One\r\nTwo </script><img src=x>",
        "tokenizer.model": b"\xff\0",
        "chat_template.json": b"[1]",
    }
    page.open(saved({}, assets=assets, metadata={"tokenizer.chat_template": TEMPLATE * 200}))
    page.click("summary", "chat_template.jinja")
    assert "<b>{{ m.content }}</b>" in page.text("details[open]")
    assert sorted(contents(page, "pre")) == sorted(
        [TEMPLATE * 200, TEMPLATE + "!", TEMPLATE, "One\nTwo </script><img src=x>", "[1]"]
    )
    assert "tokenizer.model not shown" in page.text()
    assert page.texts("main :is(b, img)") == []


def test_a_damaged_asset_is_left_out(page):
    path = Path(saved({}, assets={"notes.txt": b"some notes"}))
    path.write_bytes(path.read_bytes().replace(b"some notes", b"some votes"))
    page.open(path)
    assert "notes.txt not shown" in page.text()


def parts_of(page, model, *files):
    """The bytes of each part of the legend, once they are known to add up to the files."""
    page.open(model)
    page.tab("Sizes")
    script = """return [...document.querySelectorAll(".whole .dim[title]")]
        .map((e) => [e.previousSibling.data, e.title])"""
    parts = {label.strip(): int(title.split()[0].replace(",", "")) for label, title in page.run(script)}
    assert parts.pop("On disk") == sum(parts.values()) == sum(map(os.path.getsize, files or [model]))
    return parts


def test_the_parts_of_a_folder_add_up(page):
    os.mkdir("hub")
    saved({"w": np.ones(100, "f4")}, "hub/model.safetensors")
    Path("hub/config.json").write_text("{}".ljust(5000))
    parts = parts_of(page, "hub", *Path("hub").iterdir())
    assert (parts["float32"], parts["assets"], parts["all else"] < 200) == (400, 5000, True)


def test_storage_that_views_share_is_counted_once(page):
    torch = optional("torch")
    whole, fused = torch.ones(100, 100), torch.ones(100, 200, dtype=torch.float16)
    tensors = {
        "part": whole[10:20],
        "whole": whole,
        "turned": whole.T,
        "q": fused[:, :100],
        "k": fused[:, 100:],
    }
    torch.save(tensors | {"repeated": torch.ones(1, dtype=torch.int8).expand(9000)}, "m.pt")
    parts = parts_of(page, "m.pt")
    assert [parts[dtype] for dtype in ("float32", "float16", "int8")] == [40_000, 40_000, 1]
    rows = {row.split()[0]: row for row in page.texts("tbody tr")}
    assert (rows["part"].endswith("shared"), "4.0 kB 0 B" in rows["part"], "shared" in rows["k"]) == (
        True,
        True,
        False,
    )


def test_compressed_arrays_count_as_they_are_stored(page):
    noise = np.random.default_rng(0).integers(256, size=9000).astype("u1")
    np.savez_compressed("m.npz", zeros=np.zeros(10**5), noise=noise)
    parts = parts_of(page, "m.npz")
    assert (parts["float64"] < 2000, 8900 < parts["uint8"] <= 9000, parts["all else"] > 0) == (
        True,
        True,
        True,
    )
    np.savez_compressed("text.npz", words=np.array(["word"] * 5000))
    assert parts_of(page, "text.npz")["saved by encoding"] < 0


def test_an_overlay_gives_its_own_bytes(page, tmp_path):
    overlay = save_pair(tmp_path)[1]
    assert parts_of(page, overlay)["float32"] == WIDTH * WIDTH * 4
    assert "Another 52.6 kB is borrowed" in page.text(".whole")
    assert page.texts("tbody td.number")[1:3] == ["89.5 kB", "36.9 kB"]
    assert parts_of(page, saved(adding(1, 2), "same.fbm", base=saved(adding(1, 2))))["all else"] > 0


def test_changes_have_a_relative_size_and_name_the_side_of_a_nan(page):
    before = {"large": np.full(4, 1000.0), "small": np.full(4, 0.5), "broken": np.array([1, np.inf, 1])}
    after = {"large": before["large"] + 1, "small": before["small"] * 2, "broken": np.array([np.nan, 1, 1])}
    page.open(saved(before, "a.fbm"), saved(after, "b.fbm"))
    assert page.texts("tbody tr")[1:] == [
        "large float64[4] 100% of values, by up to 1 1 0.1%",
        "small float64[4] 100% of values, by up to 0.5 0.5 100%",
        "broken float64[3] 66.7% of values 1 NaN in b.fbm 1 infinite in a.fbm infinite",
    ]


def test_long_values_assets_and_ties_show_what_changed(page):
    def version(word, second):
        text = f"{TEMPLATE * 3}{word}{TEMPLATE}"
        return saved(
            {"a": weight, "b": second}, f"{word}.fbm", metadata={"t": text}, assets={"t.txt": text.encode()}
        )

    weight = np.ones(2)
    page.open(version("old", weight), version("new", weight.copy()))
    assert (contents(page, "pre del"), contents(page, "pre ins")) == (["old"] * 2, ["new"] * 2)
    assert contents(page, "pre")[1] == f"{TEMPLATE * 3}new{TEMPLATE}"
    page.open(
        "old.fbm", saved(fbmodel.load("old.fbm").model.replace(tensors={"a": weight, "b": weight.copy()}))
    )
    assert (page.texts("h2"), page.text(".cards tr")) == (
        ["The tensors are equal", "Ties 1"],
        "b tied to a not tied",
    )


def test_nan_has_a_filter_and_search_reads_no_notes(page):
    tensors = {"finance": np.ones(2), "broken": np.full(2, np.nan), "huge": np.full(2, np.inf)}
    page.open(saved(tensors), "--stats")
    page.tab("Tensors")
    for choice, names in (("NaN or", ["broken", "huge"]), ("infinity", ["huge"]), ("NaN", ["broken"])):
        page.choose(choice)
        assert page.texts("td.name") == names
    page.choose("All")
    page.search("nan")
    assert page.texts("td.name") == ["finance"]


def test_no_digit_is_false(page):
    shown = {12345.6: "12345.6", 0.99996: "0.99996", 0.5: "0.5", 123456789: "1.23457e+8"}
    spread = {
        12345.6: "12346",
        0.99996: "1.00",
        1.234996: "1.23",
        999.7: "1000",
        255: "255",
        1.5e-5: "1.50e-5",
    }
    tensors = [np.array([value]) for value in shown] + [np.array([0, value]) for value in spread]
    page.open(saved({f"t{n}": tensor for n, tensor in enumerate(tensors)}), "--stats")
    page.tab("Tensors")
    assert page.texts("tbody td:nth-child(6)") == [*shown.values(), *spread.values()]


def test_names_keep_to_one_line_and_show_what_they_hold(page):
    long = "model.diffusion_model.input_blocks.4.1.transformer_blocks.0.attn1.to_out.0.lora_A.default.weight"
    family, persian = "👩\u200d👩\u200d👧", "\u0645\u06cc\u200c\u0631\u0648\u0645"
    names = {long: long, "a\r\nb": "a\\r\\nb", "a\u200db": "a\\u{200d}b", family: family, persian: persian}
    page.open(saved({name: np.ones(2) for name in names}), "--stats")
    page.tab("Tensors")
    assert contents(page, "td.name") == list(names.values())
    lines = """const text = new Range();
        text.selectNode(arguments[0].firstChild);
        return text.getClientRects().length"""
    assert page.run(lines, page.driver.find_element("css selector", "td.name")) == 1


def test_printing_has_every_row_and_column_and_a_tab_keeps_its_place(page):
    page.open(saved({f"{'long_name.' * 12}{n}": np.arange(3.0) for n in range(210)}), "--stats")
    page.tab("Tensors")
    page.run("document.querySelector('.scroll').scrollTop = 500")
    page.tab("Summary")
    page.tab("Tensors")
    assert page.run("return document.querySelector('.scroll').scrollTop") == 500
    printed = base64.b64decode(page.driver.execute_cdp_cmd("Page.printToPDF", {})["data"])
    assert (len(re.findall(rb"/Type /Page\b", printed)) > 3, len(page.texts("td.name"))) == (True, 210)
    metrics = {"width": 700, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    page.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    page.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print"})
    assert page.run("return document.querySelector('table').getBoundingClientRect().right") <= 700
