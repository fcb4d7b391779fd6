"""A real browser on real TensorBoard, looking for answers that were planted in the logs."""

import dataclasses
import http.server
import io
import json
import re
import threading
import zipfile

import numpy as np
import pytest
from playwright.sync_api import expect

from kerasdebug.diff.records import LayerValues, Side
from kerasdebug.diff.report import Report
from kerasdebug.events import format
from tests.browser import LOADERS, tensorboard
from tests.events import synthetic
from tests.events.synthetic import event_file, overflow_from_step_340, report, write_log, writer
from tests.plugin.looking import expect_choice, fault_box, heat, pixels, point

pytestmark = [pytest.mark.browser, pytest.mark.slow]

ANSWER = "l2_norm overflows in float16 from step 340"
NESTED = ["stem", "a/x", "a/b/y", "a/b", "a", "c/z", "c", "head"]
# Stops the page's own polling, so that only the reload button can bring new data.
NO_POLLING = """if (parent !== window) {
  const later = setTimeout;
  window.setTimeout = (action, delay) => (delay < 1000 ? later(action, delay) : 0);
}"""


def drag(tab, start, stop):
    tab.page.mouse.move(*point(tab, *start))
    tab.page.mouse.down()
    tab.page.mouse.move(*point(tab, *stop), steps=3)
    tab.page.mouse.up()


def download(tab, form):
    with tab.page.expect_download() as started:
        tab.frame.locator(f"#download-{form}").click()
    return started.value.suggested_filename, started.value.path().read_bytes()


@pytest.mark.parametrize("loader", LOADERS)
def test_the_tab_opens_by_itself_on_the_answer(loader, visit, tmp_path):
    write_log(tmp_path, overflow_from_step_340())
    with tensorboard("--logdir", tmp_path, "--path_prefix=/some/prefix", loader=loader) as server:
        tab = visit("", url=server.url)
        expect(tab.frame.locator("#answer")).to_have_text(ANSWER)
        expect(tab.frame.locator("#cause")).to_have_text(synthetic.CAUSE)
        for fact in ("jax+gpu:1+xla+mixed_float16", "Test GPU", "0.4.38", "Test CPU", "3.10.0"):
            expect(tab.frame.locator("#sides")).to_contain_text(fact)
        expect(tab.frame.locator("#table .badge.fault")).to_have_text(["precision"])
        assert fault_box(tab) == pytest.approx((340 / 500, 1, 3 / 5, 4 / 5), abs=0.02)
        assert len(json.loads(download(tab, "json")[1])) == 5
        tab.page.close()


def test_agreement_says_what_was_checked_and_what_was_not(visit, logs):
    write_log(logs, dict.fromkeys([0, 10], report({"relu": "unchecked"})))
    tab = visit()
    expect(tab.frame.locator("#answer")).to_contain_text("agrees with the reference in 4 layers")
    tab.frame.get_by_text("Unchecked:").click()
    expect(tab.frame.locator(".listing li")).to_have_text("relu: It draws random numbers.")
    # Stripes, not a hue, tell an unchecked cell from a healthy one.
    healthy, unchecked = (heat(tab)[row, 20:60] for row in (15, 45))
    assert (len(np.unique(healthy, axis=0)), len(np.unique(unchecked, axis=0))) == (1, 2)


def test_hover_click_and_keys_choose_a_cell_and_the_link_restores_it(visit, logs):
    write_log(logs, overflow_from_step_340())
    tab = visit()
    expect_choice(tab, "l2_norm", 340)
    tab.page.mouse.move(*point(tab, 110 / 500, 1.5 / 5))
    expect(tab.frame.locator("#tooltip")).to_have_text(re.compile("relu.*step100.*ok.*0.25×"))
    tab.page.mouse.click(*point(tab, 110 / 500, 1.5 / 5))
    expect_choice(tab, "relu", 100)
    for key in ("Right", "Right", "Down", "Down", "Down", "Up", "Left"):
        tab.page.keyboard.press(f"Arrow{key}")
    expect_choice(tab, "l2_norm", 120)
    expect(tab.frame.locator("#table h2")).to_have_text("Layers at step 120")
    tab.frame.locator("#table").get_by_text("dense_1").click()
    expect(tab.page).to_have_url(re.compile(r"step=120&p\.kerasdebug\.layer=dense_1"))
    expect_choice(visit("", url=tab.page.url), "dense_1", 120)

    tab.page.evaluate("location.hash = 'kerasdebug&p.kerasdebug.step=399&p.kerasdebug.layer=relu'")
    expect_choice(tab, "relu", 380)


def test_zooming_and_panning_move_the_cells_and_the_output_error_together(visit, logs):
    write_log(
        logs,
        {s: report({"relu": "wrong"}, output="wrong") if s == 60 else report() for s in range(100)},
    )
    tab = visit()

    def assert_fault_spans(left, right):
        assert fault_box(tab)[:2] == pytest.approx((left, right), abs=0.012)
        mark = tab.frame.locator(".output .fault-marks").bounding_box()
        assert mark["x"] + mark["width"] / 2 == pytest.approx(point(tab, left, 0)[0], abs=6)

    assert_fault_spans(0.60, 0.61)
    drag(tab, (0.5, 0.1), (0.7, 0.1))
    assert_fault_spans(0.50, 0.55)
    tab.page.keyboard.down("Shift")
    drag(tab, (0.5, 0.1), (0.25, 0.1))
    tab.page.keyboard.up("Shift")
    assert_fault_spans(0.25, 0.30)
    tab.frame.locator("#zoom-in").click()
    assert_fault_spans(0.25, 0.35)
    tab.frame.locator("#zoom-reset").click()
    assert_fault_spans(0.60, 0.61)
    tab.page.mouse.move(*point(tab, 0.8, 0.1))
    tab.page.keyboard.down("Control")
    tab.page.mouse.wheel(0, -120)
    expect(tab.frame.locator(".step-axis text").first).to_have_text("40")
    assert_fault_spans(0.40, 0.42)


def test_a_fault_at_one_step_in_10000_stays_visible_and_one_click_away(visit, logs):
    reports = dict.fromkeys(range(10_000), report())
    reports[7777] = report({"relu": "nonfinite"})
    write_log(logs, reports, tensors=None)
    tab = visit("#kerasdebug&step=0&layer=dense")
    assert fault_box(tab) == pytest.approx((0.7777, 0.7777, 0.2, 0.4), abs=0.015)
    tab.page.mouse.click(*point(tab, 0.7777, 0.3))
    expect_choice(tab, "relu", 7777)


def test_a_fault_in_one_layer_of_2000_stays_visible_and_zooms_into_view(visit, logs):
    names = [f"n{index}" for index in range(2000)]
    write_log(
        logs, {0: report(names=names), 1: report({"n1501": "wrong"}, names=names)}, tensors=None
    )
    tab = visit("#kerasdebug&step=0&layer=n0")
    assert fault_box(tab) == pytest.approx((0.5, 1, 0.75, 0.75), abs=0.015)
    expect(tab.frame.locator(".label.faulty .name")).to_have_text("n1501")
    tab.page.mouse.click(*point(tab, 0.75, 0.75))
    expect_choice(tab, "n1501", 1)
    for _ in range(8):
        tab.page.keyboard.press("+")
    expect(tab.frame.locator(".labels")).to_contain_text("n15001500n15011501n15021502")


def test_the_switches_show_carried_error_and_gradients(visit, logs):
    written = report(backward={"dense": "ok", "relu": "wrong"})
    last = written.layers[4]
    inherits = dataclasses.replace(last.forward, carried_error=0.9)
    written.layers[4] = dataclasses.replace(last, forward=inherits)
    write_log(logs, {0: written})
    tab = visit()
    expect(tab.frame.locator("#phase-backward")).to_have_attribute("aria-pressed", "true")
    assert fault_box(tab)[2:] == pytest.approx((0.2, 0.4), abs=0.02)
    expect(tab.frame.locator("#table tbody .badge")).to_have_text(["ok", "wrong"])
    expect(tab.frame.locator("[data-picture=pooled]")).to_be_visible()

    tab.frame.locator("#phase-forward").click()
    assert len(set(heat(tab)[15::30, 50].sum(axis=-1))) == 1
    tab.frame.locator("#metric-carried_error").click()
    *others, darkest = heat(tab)[15::30, 50].sum(axis=-1)
    assert darkest < min(others)


def test_an_infinite_error_is_not_drawn_as_a_number(visit, logs):
    lost = dataclasses.replace(synthetic.metrics("nonfinite"), carried_error=np.inf)
    write_log(logs, {0: report(), 1: dataclasses.replace(report(), output=lost)})
    tab = visit()
    expect(tab.frame.locator("#answer")).to_contain_text("The outputs differ from step 1")
    tick = tab.frame.locator(".output").get_by_text("∞").bounding_box()
    mark = tab.frame.locator(".output .fault-marks").bounding_box()
    assert tick["y"] < mark["y"] + mark["height"] / 2 < tick["y"] + tick["height"]


def test_filter_faults_only_and_folding(visit, logs):
    write_log(logs, {0: report({"a/b/y": "wrong"}, names=NESTED)})
    tab = visit("#kerasdebug&layer=stem")
    labels, table = (tab.frame.locator(f"{part} .name") for part in (".labels", "#table"))
    expect(labels).to_have_text(NESTED)
    tab.frame.locator("#filter").press_sequentially("A/b")
    for names in (labels, table):
        expect(names).to_have_text(["a/b/y", "a/b"])
    tab.frame.locator("#filter").fill("")
    tab.frame.locator("#faults-only").check()
    for names in (labels, table):
        expect(names).to_have_text(["a/b/y"])
    tab.frame.locator("#faults-only").uncheck()

    tab.frame.locator("#depth").select_option("1")
    expect(labels).to_have_text(["stem", "a", "c", "head"])
    assert fault_box(tab)[2:] == pytest.approx((0.25, 0.5), abs=0.02)
    tab.page.mouse.click(*point(tab, 0.5, 1.5 / 4))
    expect_choice(tab, "a/b/y", 0)
    tab.frame.get_by_label("Unfold a").click()
    expect(labels).to_have_text(["stem", "a/x", "a/b", "a", "c", "head"])
    tab.frame.get_by_label("Fold a", exact=True).click()
    expect(labels).to_have_count(4)


def test_a_layer_shows_its_history_pictures_channels_and_worst_elements(visit, logs):
    reference = np.ones((4, 6, 5, 3), np.float32)
    target = reference.copy()
    target[2, 4, 1, 2], target[1, 0, 3, 0] = 9.5, 0.25
    planted = LayerValues(reference, target)
    reports = overflow_from_step_340().items()
    write_log(logs, {s: dataclasses.replace(r, values=lambda index: planted) for s, r in reports})
    tab = visit()
    expect(tab.frame.locator("#worst tbody td")).to_have_text(
        ["[2, 4, 1, 2]", "1", "9.5", "8.5", "[1, 0, 3, 0]", "1", "0.25", "-0.75"]
    )

    def odd_pixels(picture):
        tab.settle()
        image = pixels(tab.frame.locator(f"[data-picture={picture}] canvas"))
        return image.shape[:2], np.argwhere((image != image[-1, 0]).any(axis=-1)).tolist()

    expect(tab.frame.locator("#channel")).to_have_value("2")
    assert odd_pixels("reference") == ((6, 5), [])
    assert odd_pixels("target") == odd_pixels("difference") == ((6, 5), [[4, 1]])
    bars = tab.frame.locator(".bar rect:not(.target)")
    heights = [float(bar.get_attribute("height")) for bar in bars.all()]
    assert heights[0] / heights[2] == pytest.approx(0.75 / 8.5)
    tab.frame.locator(".bar").first.click()
    assert odd_pixels("difference") == ((6, 5), [[0, 3]])
    tab.frame.locator("#channel").press("ArrowUp")
    assert odd_pixels("difference") == ((6, 5), [])
    tab.frame.locator("#all-channels").click()
    assert odd_pixels("difference") == ((120, 3), [[33, 0], [81, 2]])

    chart = tab.frame.locator("#history svg")
    own, limit = (chart.locator(f".line.{kind}").bounding_box() for kind in ("own", "limit"))
    assert own["y"] < limit["y"] < own["y"] + own["height"]
    chart.click(position={"x": chart.bounding_box()["width"] - 9, "y": 40})
    expect_choice(tab, "l2_norm", 480)
    expect(tab.frame.locator("#worst tbody td").first).to_have_text("[2, 4, 1, 2]")


def test_a_link_to_a_timelines_full_name_opens_it(visit, logs):
    write_log(logs, {0: report({"dense": "wrong"}, target=Side("xla"))})
    write_log(logs, dict.fromkeys([0, 500], report(target=Side("xla"))))
    tab = visit()
    tab.frame.get_by_title("diff/xla", exact=True).click()
    expect(tab.page).to_have_url(re.compile("run=diff%2Fxla$"))
    restored = visit("", url=tab.page.url)
    expect(restored.frame.locator("#answer")).to_have_text(
        "dense computes something else from step 0"
    )


def test_downloads_hold_the_selected_values_and_say_what_they_lack(visit, logs):
    names = [f"n{index}" for index in range(30)]
    write_log(logs, {0: report({"n25": "wrong"}, names=names)})
    tab = visit()
    notes, index = tab.frame.locator("#selection"), tab.frame.locator("#index")
    name, data = download(tab, "json")
    assert name.endswith("_step0.json")
    assert [node["node"] for node in json.loads(data)] == [f"{i}_n{i}" for i in range(10)]
    expect(notes).to_contain_text("leaves out the culprit, 25_n25")

    index.fill("faults, 9-10")
    expect(notes).to_contain_text('tensors="0-9,faults,10"')
    with np.load(io.BytesIO(download(tab, "npz")[1])) as npz:
        np.testing.assert_array_equal(npz["25_n25/target"], synthetic.values(25).target)
    with zipfile.ZipFile(io.BytesIO(download(tab, "zip")[1])) as archive:
        text = np.loadtxt(archive.open("reference/25_n25.txt"), np.float32)
    np.testing.assert_array_equal(text, synthetic.values(25).reference.reshape(-1, 3))

    for bad in ("5-2", "a"):
        index.fill(f"1,{bad}")
        expect(notes.locator(".error")).to_contain_text(f"'{bad}'")


@pytest.mark.parametrize(
    "link",
    [
        "?intermediateIndex=3,%200-1#kerasdebug",
        "#kerasdebug&intermediateIndex=3,0-1",
        "#kerasdebug&p.kerasdebug.intermediateIndex=3%2C0-1",
    ],
)
def test_the_url_gives_the_selection(link, visit, logs):
    write_log(logs, {0: report()})
    nodes = json.loads(download(visit(link), "json")[1])
    assert [node["node"] for node in nodes] == ["0_dense", "1_relu", "3_l2_norm"]


def test_an_empty_page_fills_by_itself_and_updates_keep_the_selection(visit, logs):
    tab = visit()
    expect(tab.frame.locator("#empty pre")).to_contain_text("callbacks=[kd.DiffCallback(")
    timeline = write_log(logs, dict.fromkeys([0, 20, 40], report({"dense": "unchecked"})))
    expect(tab.frame.locator("#answer")).to_contain_text("agrees")
    tab.settle()
    tab.page.mouse.click(*point(tab, 0.5, 0.3))
    expect_choice(tab, "relu", 20)
    tab.frame.get_by_text("Unchecked:").click()
    tab.frame.locator("#filter").press_sequentially("l")
    timeline.write(340, report({"l2_norm": "precision"}))
    expect(tab.frame.locator("#answer")).to_have_text(ANSWER)
    expect_choice(tab, "relu", 20)
    expect(tab.frame.locator("#filter")).to_be_focused()
    expect(tab.frame.locator("#unchecked li")).to_be_visible()
    assert fault_box(tab)[1:] == pytest.approx((1, 1 / 3, 2 / 3), abs=0.03)


def test_tensorboards_reload_button_and_dark_mode(visit, logs):
    timeline = write_log(logs, {0: report()})
    tab = visit(script=NO_POLLING)
    timeline.write(340, report({"l2_norm": "precision"}))
    tab.page.locator("app-header-reload button").click()
    expect(tab.frame.locator("#answer")).to_have_text(ANSWER)
    expect_choice(tab, "l2_norm", 340)

    light = fault_box(tab)
    tab.page.locator("app-header-dark-mode-toggle button").click()
    tab.page.get_by_role("menuitem", name="Dark").click()
    expect(tab.frame.locator("html")).to_have_css("background-color", "rgb(27, 29, 33)")
    assert fault_box(tab, "dark") == light


def test_logdir_spec_names_the_runs(visit, tmp_path):
    write_log(tmp_path / "a", {0: report(target=Side("xla"))})
    write_log(tmp_path / "b", overflow_from_step_340())
    spec = f"old:{tmp_path / 'a'},new:{tmp_path / 'b'}"
    with tensorboard("--logdir_spec", spec, loader="python") as server:
        tab = visit(url=server.url)
        expect(tab.frame.locator("#answer")).to_have_text(ANSWER)
        expect(tab.frame.locator("#runs .name")).to_have_text(["new", "old"])
        tab.page.close()


def test_it_works_in_a_narrow_frame_of_another_origin_as_in_a_notebook(visit, server, logs):
    write_log(logs, overflow_from_step_340())
    tab = visit()
    cell = (
        f'<link rel=icon href="data:,"><iframe width=800 height=800 src="{server.url}#kerasdebug">'
    )

    class Notebook(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(
                f"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n{cell}</iframe>".encode()
            )

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Notebook) as notebook:
        threading.Thread(target=notebook.serve_forever, args=[0.05], daemon=True).start()
        tab.page.goto(f"http://127.0.0.1:{notebook.server_port}/")
        notebook.shutdown()
    frame = tab.page.frame_locator("iframe").frame_locator("iframe[src*='name=kerasdebug']")
    expect(frame.locator("#answer")).to_have_text(ANSWER)
    frame.locator("#table").get_by_text("relu").click()
    expect(frame.locator("#layer-name")).to_have_text("relu")
    assert frame.locator("html").evaluate("(page) => page.scrollWidth <= page.clientWidth")


def test_names_stay_text(visit, logs):
    markup = "<img src=x onerror=alert(1)>\"'&amp;#?%2F+"
    name, run = f"../../{markup}", logs / f"..{markup} 层"
    written = report({name: "wrong"}, names=[name, "$array"], target=Side(markup, markup, markup))
    write_log(logs, {0: report()})
    write_log(run, {0: written})
    tab = visit()
    expect(tab.frame.locator("#answer code")).to_have_text(name)
    expect(tab.frame.locator("#runs .name").first).to_contain_text(run.name)
    tab.page.mouse.click(*point(tab, 0.5, 0.25))
    tab.page.mouse.move(*point(tab, 0.4, 0.25))
    expect(tab.frame.locator("#tooltip strong")).to_have_text(name)
    expect(tab.frame.locator("img")).to_have_count(0)
    file_name, data = download(tab, "zip")
    assert re.fullmatch(r"[\w-]+\.zip", file_name)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        assert all(re.fullmatch(r"(\w+/)?[\w-]+\.\w+", member) for member in archive.namelist())
    expect(tab.page).to_have_url(re.compile("layer="))
    restored = visit("", url=tab.page.url)
    expect_choice(restored, name, 0)
    expect(restored.frame.locator("#problems")).to_be_empty()


def test_what_cannot_be_read_gives_a_message_while_the_rest_shows(visit, logs, monkeypatch):
    path = event_file(write_log(logs, overflow_from_step_340()))
    data = bytearray(path.read_bytes()[:-50])
    data[len(data) // 4] ^= 1
    path.write_bytes(data)
    next(logs.rglob("*fault3.npz")).unlink()
    with monkeypatch.context() as future:
        future.setattr(format, "VERSION", 99)
        writer(logs, target=Side("future")).write(0, report())
    tab = visit("#kerasdebug&run=gone")
    expect(tab.frame.locator("#problems li")).to_contain_text(
        ["format version 99", "is damaged", "is cut short", "no run “gone”"]
    )
    expect(tab.frame.locator("#answer")).to_have_text(ANSWER)
    expect(tab.frame.locator("#no-values")).to_contain_text("is gone")
    expect(tab.frame.locator("[data-picture=pooled]")).to_be_visible()
    assert fault_box(tab)[0] == pytest.approx(340 / 480, abs=0.01)


def test_a_layers_panel_shows_its_line_and_its_neighbours(visit, logs):
    planted = report({"l2_norm": "precision", "dense_1": "unchecked"})
    inputs = {"l2_norm": ("relu", "dense_1"), "logits": ("l2_norm",)}
    layers = [
        dataclasses.replace(row, line=f"<b>{row.name}</b> <- 1,2", inputs=inputs.get(row.name, ()))
        for row in planted.layers
    ]
    write_log(
        logs, {0: Report(layers, planted.reference, planted.target, planted.output, planted.values)}
    )
    tab = visit()
    expect(tab.frame.locator("#layer-line")).to_have_text("<b>l2_norm</b> <- 1,2")
    expect(tab.frame.locator("#fed-by button")).to_have_text(["1 reluok", "2 dense_1unchecked"])
    tab.frame.locator("#feeds button").click()
    expect_choice(tab, "logits", 0)
    expect(tab.frame.locator("#fed-by .badge")).to_have_text("precision")
    expect(tab.frame.locator("#feeds")).to_have_count(0)
