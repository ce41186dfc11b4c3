# ruff: noqa: F811  Imported fixtures are redefined as parameters.
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from browser import get_page, page  # noqa: F401
from PIL import Image

from muda_tf.data.index import build_index
from muda_tf.data.labels import extend_class_names
from muda_tf.data.readers.locations import find_annotations
from muda_tf.errors import UserError
from muda_tf.estimators.sample_selection import Suggestion
from muda_tf.labelling.page import render_labelling_page

SPECIAL_NAMES = [
    *('say "hi", twice', "=1+1", "</script><img src=x>", "猫"),
    *("cat ", "cat", " NA", "'-1", "a\nb"),
]
PETS = ["cat", "dog"]
MANY_CLASSES = [f"class {index}" for index in range(40)]


@pytest.fixture
def paths(tmp_path):
    names = ['a "b", c\\d.png', "<!--猫.png", "caf\udce9.png", *(f"{n}.png" for n in range(8))]
    for index, name in enumerate(names):
        Image.new("L", (8, 8) if index else (1500, 500), 20 * index).save(tmp_path / name)
    return [str(tmp_path / name) for name in names]


def create_rows(paths, guess="", purpose="teach"):
    return [Suggestion(path=path, guess=guess, purpose=purpose) for path in paths]


def create_fake_run(path, classes, examples=None):
    metrics = {"class_examples": examples}
    return SimpleNamespace(path=path, identity="0", class_names=classes, metrics=metrics)


@pytest.fixture
def open_page(page, tmp_path):
    """Write labels.html and load it. The run's path is unique, so no test sees another's state."""

    def write_and_load(rows, classes, csv_name="labels.csv", name="run", examples=None):
        run, file = create_fake_run(tmp_path / name, classes, examples), tmp_path / "labels.html"
        file.write_text(render_labelling_page(rows, run, tmp_path / csv_name), "utf-8")
        page.goto(file.as_uri())

    return write_and_load


@pytest.fixture
def save_csv(page, tmp_path):
    """Download as a browser does, which never replaces a file, and read the file that is named."""

    def download_and_read(classes):
        with page.expect_download() as download:
            page.click("#save")
        if not (path := tmp_path / "downloads" / download.value.suggested_filename).exists():
            download.value.save_as(path)
        return find_annotations(path.with_name(page.inner_text("#saved-name")), classes)

    return download_and_read


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def get_labels(page):
    return page.locator("#gallery .labelled span").all_text_contents()


def test_saved_csv_round_trips_special_names(page, open_page, save_csv, paths):
    open_page(create_rows(paths, "=1+1"), SPECIAL_NAMES)
    assert page.locator("#classes span").all_text_contents() == SPECIAL_NAMES
    assert save_csv(SPECIAL_NAMES) == []
    press_keys(page, *"123456789", "-", "ArrowRight")
    assert page.inner_text("#finish h2") == "10 labelled, 1 skipped"
    expected = list(zip(paths, [*SPECIAL_NAMES, "none of these"], ["teach"] * 10, strict=False))
    assert save_csv(SPECIAL_NAMES) == expected


def test_page_names_a_file_with_the_current_labels_after_each_save(
    page, open_page, save_csv, paths, tmp_path
):
    open_page(create_rows(paths[:3]), PETS)
    for keys, expected in (
        (["1"], ["cat"]),
        (["2", "2"], ["cat", "dog", "dog"]),
        (["Control+z", "1"], ["cat", "dog", "cat"]),
    ):
        press_keys(page, *keys)
        assert [row.name for row in save_csv(PETS)] == expected
    notice = page.inner_text("#saved")
    assert re.match(r"Saved 3 labels as labels-3-of-3-\w+\.csv in your browser's download", notice)
    assert str(tmp_path / "labels.csv") in notice


def test_blank_labels_error_says_where_the_page_saves(photo_directories, tmp_path):
    source, target = (str(photo_directories / name) for name in ("source", "target"))
    (tmp_path / "round.csv").write_text(f"path,label,guess,purpose\n{target}/red/0.png,,,teach\n")
    with pytest.raises(UserError, match=r"download directory, as round-N-of-M-\*\.csv"):
        build_index(Path(), 0, [source], target, labels=[str(tmp_path / "round.csv")])


def test_saved_file_is_marked_out_of_date_while_the_labels_differ(page, open_page, save_csv, paths):
    open_page(create_rows(paths), PETS)
    press_keys(page, "1")
    assert not page.is_visible("#stale")
    save_csv(PETS)
    press_keys(page, "2")
    page.reload()
    assert re.search(r"out of date.*labels-1-of-11-", page.inner_text("#stale"))
    assert page.is_visible("#stale") and not page.is_visible("#saved")
    press_keys(page, "Control+z")
    assert page.is_visible("#saved") and not page.is_visible("#stale")


@pytest.mark.parametrize("selector", ["#classes button >> nth=0", "#guess", "#none"])
def test_double_click_gives_one_answer(page, open_page, paths, selector):
    open_page(create_rows(paths, "dog"), PETS)
    page.dblclick(selector)
    assert len(get_labels(page)) == 1
    page.clock.run_for(600)
    page.click(selector)
    assert len(get_labels(page)) == 2


@pytest.mark.parametrize("page", ["phone"], indirect=True)
def test_double_tap_gives_one_answer(page, open_page, paths):
    open_page(create_rows(paths), PETS)
    page.tap("#classes button >> nth=1")
    page.tap("#classes button >> nth=1")
    page.tap("#classes button >> nth=0")
    assert get_labels(page) == ["dog", "cat"]


def test_answers_stay_with_their_images_when_the_suggestions_change(
    page, open_page, save_csv, paths
):
    open_page(create_rows(paths[:4]), PETS)
    press_keys(page, *"122")
    open_page(create_rows([paths[1], paths[5], paths[0], *paths[6:]]), PETS)
    assert page.inner_text("#count") == "2 of 8 labelled, and 1 from an earlier page"
    press_keys(page, "1")
    expected = {paths[0]: "cat", paths[1]: "dog", paths[2]: "dog", paths[5]: "cat"}
    assert {row.path: row.name for row in save_csv(PETS)} == expected
    open_page(create_rows([paths[0], paths[9]]), PETS, "more.csv")
    assert [row.path for row in save_csv(PETS)] == [paths[0]]


def test_pages_of_two_runs_differ_and_share_no_answers(page, open_page, paths):
    colours = set()
    for name in ("run", "run-round2"):  # The paths are fixed, since random hues can collide.
        open_page(create_rows(paths), PETS, name=f"/{name}")
        assert page.title() == page.inner_text("h1") == f"{name}: labels.csv"
        assert get_labels(page) == []
        press_keys(page, "1")
        colours.add(page.evaluate("getComputedStyle(document.documentElement).borderTopColor"))
    assert len(colours) == 2


def test_undo_history_survives_a_reload(page, open_page, paths):
    open_page(create_rows(paths[:4], "dog"), ["000", "1", "dog"])
    page.click("#classes button >> nth=1")
    press_keys(page, "Enter", "0", "1")
    page.reload()
    assert page.inner_text("#count") == "4 of 4 labelled"
    press_keys(page, "Control+z", "ArrowRight")
    page.click("#gallery button >> nth=0")
    press_keys(page, "2", "Control+z")
    assert get_labels(page) == ["1", "dog", "000"]


def test_search_selects_the_typed_class(page, open_page, paths):
    classes = ["desk_lamp", "Café", "desk", "-5 °C", "Apple", "apple", *MANY_CLASSES]
    open_page(create_rows(paths, "Café"), classes)
    page.keyboard.type("-5 °C\napple\nApple\ndesk\ncafe\nlamp desk\nnone\nclass 1")
    press_keys(page, "ArrowDown", "Enter")
    expected = ["-5 °C", "apple", "Apple", "desk", "Café", "desk_lamp", "none of these", "class 10"]
    assert get_labels(page) == expected


def test_search_box_takes_shortcut_keys_as_text(page, open_page, paths):
    open_page(create_rows(paths), ["5 °C", "-5 °C"])
    page.click("#search")
    page.keyboard.type("-5\n1")
    assert get_labels(page) == ["-5 °C", "5 °C"]


def test_control_z_in_the_search_box_undoes_text_and_no_answer(page, open_page, paths):
    open_page(create_rows(paths), MANY_CLASSES)
    page.keyboard.type("class 7\nclass 8\nc")
    press_keys(page, "Control+z")
    assert page.input_value("#search") == "" and get_labels(page) == ["class 7", "class 8"]
    page.keyboard.type("class 9\n")
    press_keys(page, "Control+z")
    assert get_labels(page) == ["class 7", "class 8"]


@pytest.mark.parametrize(("guess", "expected"), [("dog", ["cat", "dog"]), ("", ["cat"])])
def test_enter_twice_on_a_focused_class_does_not_repeat_it(page, open_page, paths, guess, expected):
    open_page(create_rows(paths, guess), PETS)
    page.focus("#classes button >> nth=0")
    press_keys(page, "Enter", "Enter")
    assert get_labels(page) == expected


def test_held_key_labels_one_image(page, open_page, paths):
    open_page(create_rows(paths), PETS)
    for _ in range(3):
        page.keyboard.down("1")
    page.keyboard.up("1")
    assert get_labels(page) == ["cat"]


@pytest.mark.parametrize("page", ["phone"], indirect=True)
def test_earlier_answer_is_visible_and_clearable_on_a_phone(page, open_page, paths):
    open_page(create_rows(paths), MANY_CLASSES, examples=dict.fromkeys(MANY_CLASSES, paths[1]))
    page.tap("#classes button >> nth=37")
    page.tap("#classes button >> nth=0")
    page.tap("#back")
    page.tap("#back")
    visible = page.locator("#editor :is(button, #answer-label)").evaluate_all(
        """all => all.filter(element => {
          const { left, right, top, bottom } = element.getBoundingClientRect();
          return [top + 2, bottom - 2].every(
            y => element.contains(document.elementFromPoint((left + right) / 2, y)));
        }).map(element => element.id || element.innerText)"""
    )
    assert {"answer-label", "clear", "class 37", "none", "back", "skip"} <= set(visible)
    assert len(set(visible) & set(MANY_CLASSES)) >= 12
    assert page.inner_text("#answer-label") == "class 37"
    page.tap("#clear")
    assert get_labels(page) == ["class 0"]
    page.tap("#undo")
    assert get_labels(page) == ["class 37", "class 0"]


def test_new_class_is_confirmed_then_offered_and_saved(page, open_page, save_csv, paths):
    open_page(create_rows(paths), PETS)
    page.keyboard.type("=guinea <b>pig\n")
    assert page.inner_text("dialog h2") == "Add the class “=guinea <b>pig”?"
    assert get_labels(page) == []
    press_keys(page, "Enter")
    page.reload()
    press_keys(page, "3", "1")
    assert [row.name for row in save_csv(PETS)] == ["=guinea <b>pig", "=guinea <b>pig", "cat"]


def test_likely_misspelling_is_questioned(page, open_page, paths):
    open_page(create_rows(paths), ["forest", "river"])
    page.keyboard.type("forrest\n")
    assert page.inner_text("dialog h2") == "Did you mean “forest”?"
    assert not page.is_visible("#confirm-new")  # `adapt` would reject it.
    page.keyboard.type("\nbeach\n\nbeech\n")
    assert page.inner_text("dialog h2") == "Did you mean “beach”?"
    page.keyboard.type("\nunkown\n\n")
    assert get_labels(page) == ["forest", "beach", "beach", "none of these"]


@pytest.mark.parametrize("name", ["CAT", "Other", "n/a", "?", "  "])
def test_name_that_adapt_would_not_add_is_not_offered_as_new(page, open_page, paths, name):
    open_page(create_rows(paths), PETS)
    page.fill("#search", name)
    assert not page.is_visible("#add")


def test_misspelling_check_agrees_with_adapt_on_random_names(page, open_page, paths):
    def is_rejected(name, known):
        try:
            extend_class_names([name], [known])
        except UserError as error:
            return "Did you mean" in str(error)
        return False

    rng, pairs = np.random.default_rng(0), []
    for _ in range(400):
        known = "k" + "".join(rng.choice(list("abcde12_"), rng.integers(2, 12)))
        edits = (rng.choice([c, "", c + "a", "3"], p=[0.8, 0.07, 0.07, 0.06]) for c in known[1:])
        if (name := "k" + "".join(edits)) != known:
            pairs.append([name, known])
    open_page(create_rows(paths[1:2]), PETS)
    actual = page.evaluate("pairs => pairs.map(([a, b]) => !!findMisspeltName(a, [b]))", pairs)
    assert actual == [is_rejected(*pair) for pair in pairs]
    assert 50 < sum(actual) < len(actual) - 50


def test_page_holds_no_guess_for_an_image_that_measures(page, open_page, save_csv, paths):
    run = create_fake_run(Path("run"), PETS)
    rows = [create_rows(paths[:1], g, "measure") for g in ["", *PETS]]
    assert len({render_labelling_page(row, run, Path("x.csv")) for row in rows}) == 1
    open_page(create_rows(paths[:1], "dog") + create_rows(paths[1:2], "", "measure"), PETS)
    press_keys(page, "Enter", "Enter")
    assert page.inner_text("#count") == "1 of 2 labelled" and not page.is_visible("#guess")
    assert page.locator("#editor .highlighted, #editor [aria-pressed=true]").count() == 0
    press_keys(page, "1")
    assert save_csv(PETS)[1] == (paths[1], "cat", "measure")


@pytest.mark.parametrize("page", ["phone"], indirect=True)
def test_page_fits_a_narrow_screen_with_tiny_and_missing_images(page, open_page, paths):
    classes = ["W" * 60, *SPECIAL_NAMES]
    open_page(create_rows([paths[1], "/missing.png"], "W" * 60), classes, examples={"猫": paths[0]})
    assert page.locator("#classes button:has(img) span").all_text_contents() == ["猫"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.locator("#image").bounding_box()["height"] >= 160
    page.click("#skip")
    assert "no such file" in page.inner_text("#error")
