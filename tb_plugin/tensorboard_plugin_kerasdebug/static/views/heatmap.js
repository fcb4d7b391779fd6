// One timeline or one run's statistics as layers × steps, and the ways to move around in it.

import {box, h, hideTooltip, pointer, present, show, showTooltip, svg} from "../dom.js";
import * as format from "../format.js";
import {METRICS, isStatistic} from "../metrics.js";
import {foldRows, hasPhases, matcher} from "../rows.js";
import {clamp, confine, floorIndex, linear, zoomed} from "../scales.js";
import {statusIcon} from "./answer.js";
import {paintCells} from "./cells.js";
import {stepAxis} from "./chart.js";
import {REACH, stepsLine, stripLabel, stripView} from "./strip.js";

const AXIS_HEIGHT = 22;
const ROW_HEIGHT = 30;
const STACKED_ROW_HEIGHT = 20;
const LABEL_HEIGHT = 15;
const COLUMN_WIDTH = 2;
const DRAG_FROM = 5;

export class HeatMap {
  #handlers;
  #props = null;
  #rows = [];
  #rowWindow = null;
  #drag = null;
  #title = h("h2", {class: "run-title"});
  #outputLabel = h("div", {class: "output-label"});
  #output = h("div", {class: "output"});
  #labels = h("div", {class: "labels"});
  #canvas = h("canvas", {});
  #marks = h("div", {class: "marks"});
  #pointerMark = h("div", {hidden: true});
  #axis = h("div", {class: "step-axis"});
  #plot;

  constructor(handlers) {
    this.#handlers = handlers;
    this.#plot = h(
      "div",
      {
        class: "plot",
        tabindex: 0,
        role: "application",
        "aria-label": "Layers by steps. Arrow keys move, plus and minus zoom, 0 shows everything.",
        onpointerdown: (event) => this.#press(event),
        onpointermove: (event) => (this.#drag ? this.#dragTo(event) : this.#hover(event)),
        onpointerup: (event) => this.#release(event),
        onpointercancel: () => this.#leave(),
        onpointerleave: () => this.#leave(),
        ondblclick: handlers.onReset,
        onwheel: (event) => this.#wheel(event),
        onkeydown: (event) => this.#key(event),
      },
      this.#canvas,
      this.#marks,
      this.#pointerMark,
    );
    const stepLabel = h("div", {class: "step-label"}, "step");
    const children = [
      this.#title,
      this.#outputLabel,
      this.#output,
      this.#labels,
      this.#plot,
      stepLabel,
      this.#axis,
    ];
    this.element = h("div", {class: "map"}, children);
  }

  /** How many columns are worth asking for. */
  get columns() {
    return clamp(Math.round(this.#plot.clientWidth / COLUMN_WIDTH), 1, 2048);
  }

  update(props) {
    const before = this.#props;
    this.#props = props;
    const {track, grid, nans, steps, selected, title, filter, faultsOnly, depth, toggled} = props;
    this.element.dataset.run = track.name;
    this.element.classList.toggle("chosen", selected !== null);
    show(
      this.#title,
      [props.stacked, title, track.answer.status],
      () => props.stacked && [statusIcon(track.answer.status), title],
    );
    if (!grid) return;

    const folding = [filter, faultsOnly, depth, toggled];
    if (["filter", "faultsOnly", "depth"].some((key) => before?.[key] !== props[key]))
      this.#rowWindow = null;
    const matches = matcher(props, track.answer);
    const shows = (row) => matches(row) && (grid.phase !== "backward" || hasPhases(row));
    this.#rows = foldRows(grid.rows, shows, props);
    if (selected?.layer !== before?.selected?.layer) this.#revealRow(this.#selectedRow());
    const {x, y, width, height, rowWindow} = this.#geometry();
    const view = [grid, ...steps, width, ...nans];
    const rowView = [...view, ...folding, ...rowWindow, height];

    this.#plot.style.height = `${height}px`;
    show(this.#canvas, [...rowView, props.scaledBy, props.dark, devicePixelRatio], () =>
      paintCells(this.#canvas, {grid, scale: this.#scale(), rows: this.#rows, x, y, width, height}),
    );
    show(this.#labels, [...rowView, selected?.layer], () => this.#labelViews(y, height));
    show(this.#marks, [...rowView, selected?.layer, selected?.step], () => [
      this.#selectionMarks(x, y),
      isStatistic(grid.metric) && track.answer.faults.map((each) => this.#findingMark(each, x, y)),
      nans.map(({step}) => h("div", {class: "nan-step", style: box({left: x(step)})})),
    ]);
    show(this.#outputLabel, view, () => stripLabel(grid));
    show(this.#output, view, () => stripView(grid, nans, x, width, this.#handlers));
    show(this.#axis, view, () => svg("svg", {width, height: AXIS_HEIGHT}, stepAxis(steps, x, 0)));
  }

  /** Zooms around a point of the plot, or else around the chosen cell. */
  zoom(factor, point) {
    const {grid, steps, selected} = this.#props;
    if (!grid) return;
    const {x, y, rowWindow} = this.#geometry();
    const [step, row] = point
      ? [x.invert(point[0]), y.invert(point[1])]
      : [selected?.step, this.#selectedRow() + 0.5];
    const inside = (value, [low, high]) =>
      value >= low && value <= high ? value : (low + high) / 2;
    this.#look(
      zoomed(steps, inside(step, steps), factor),
      zoomed(rowWindow, inside(row, rowWindow), factor),
    );
  }

  showAllRows() {
    this.#rowWindow = null;
  }

  #scale() {
    const {grid, scaledBy} = this.#props;
    return METRICS[grid.metric].scale(scaledBy);
  }

  #geometry() {
    const count = Math.max(this.#rows.length, 1);
    const below = innerHeight - scrollY - this.#plot.getBoundingClientRect().top - AXIS_HEIGHT;
    const room = this.#props.stacked ? Math.max(innerHeight * 0.28, 180) : Math.max(below, 260);
    const height = Math.round(
      Math.min(count * (this.#props.stacked ? STACKED_ROW_HEIGHT : ROW_HEIGHT), room),
    );
    const width = this.#plot.clientWidth;
    const leastRows = Math.floor(height / (LABEL_HEIGHT + 5));
    const rowWindow = confine(this.#rowWindow ?? [0, count], [0, count], leastRows);
    return {
      width,
      height,
      rowWindow,
      leastRows,
      x: linear(this.#props.steps, [0, width]),
      y: linear(rowWindow, [0, height]),
    };
  }

  #look(steps, rows) {
    const {extent, least} = this.#props;
    const count = this.#rows.length;
    this.#rowWindow =
      rows[1] - rows[0] >= count ? null : confine(rows, [0, count], this.#geometry().leastRows);
    // No window, in place of a full one, so that the axis grows with a run that is still training.
    this.#handlers.onSteps(
      steps[1] - steps[0] >= extent[1] - extent[0] ? null : confine(steps, extent, least),
    );
  }

  #selectedRow() {
    return this.#rowOf(this.#props.selected?.layer);
  }

  #rowOf(layer) {
    const {rows} = this.#props.grid;
    return this.#rows.findIndex(({members}) => members.some((each) => rows[each].name === layer));
  }

  #revealRow(place) {
    if (!this.#rowWindow || place < 0) return;
    const [low, high] = this.#geometry().rowWindow;
    const shift = Math.min(place - low, 0) + Math.max(place + 1 - high, 0);
    this.#rowWindow = [low + shift, high + shift];
  }

  /** Names every row if there is room, and else the chosen one, the faults, and some landmarks. */
  #labelViews(y, height) {
    const {grid, track} = this.#props;
    const [rows, chosen] = [this.#rows, this.#selectedRow()];
    const faults = new Set(
      track.answer.faults.filter(({phase}) => phase === grid.phase).map(({name}) => name),
    );
    const isFaulty = (place) =>
      rows[place].members.some((member) => faults.has(grid.rows[member].name));
    const visible = [...rows.keys()].filter(
      (place) => y(place + 0.5) >= 0 && y(place + 0.5) <= height,
    );
    const roomy = y(1) - y(0) >= LABEL_HEIGHT - 2;
    const stride = roomy ? 1 : Math.ceil((1.5 * LABEL_HEIGHT) / (y(1) - y(0)));
    const wanted = [(place) => place === chosen, isFaulty, (place) => place % stride === 0];
    const placed = new Set();
    for (const place of wanted.flatMap((isWanted) => visible.filter(isWanted))) {
      if (roomy || [...placed].every((other) => Math.abs(y(other) - y(place)) >= LABEL_HEIGHT))
        placed.add(place);
    }
    return [...placed]
      .sort((a, b) => a - b)
      .map((place) => {
        const {name, members, group, folded} = rows[place];
        const kinds = [
          isFaulty(place) && "faulty",
          place === chosen ? "chosen" : !roomy && "landmark",
        ];
        const classes = present(["label", kinds]).join(" ");
        const fold = {
          class: "fold",
          "aria-label": `${folded ? "Unfold" : "Fold"} ${group}`,
          onclick: () => this.#handlers.onFold(group),
        };
        return h(
          "div",
          {class: classes, style: box({top: y(place + 0.5)})},
          group && (roomy || folded || group !== name) && h("button", fold, folded ? "▸" : "▾"),
          h(
            "button",
            {class: "name", title: name, tabindex: -1, onclick: () => this.#chooseRow(place)},
            h("bdi", {}, name),
          ),
          h("span", {class: "index"}, folded ? `×${members.length}` : grid.rows[members[0]].index),
        );
      });
  }

  #selectionMarks(x, y) {
    const {grid, selected} = this.#props;
    if (!this.#rows.length) {
      const text = this.#props.filter ? "No layer matches." : "No layer is at fault.";
      return h("p", {class: "nothing"}, text);
    }
    const column = selected ? floorIndex(grid.first, selected.step) : -1;
    if (column < 0 || selected.step >= grid.next[column]) return null;
    const row = this.#selectedRow();
    const {left, width, top, height} = this.#cellBox(column, row, x, y);
    return [
      h("div", {class: "chosen-step", style: box({left: x(selected.step)})}),
      row >= 0 && h("div", {class: "chosen-cell", style: box({left, width, top, height})}),
    ];
  }

  #findingMark({name, step}, x, y) {
    const row = this.#rowOf(name);
    const left = x(Math.min(step, this.#props.extent[1]));
    const inside = Math.abs(left - clamp(left, 6, this.#plot.clientWidth - 6)) <= 6;
    const place = {left: clamp(left, 6, this.#plot.clientWidth - 6), top: y(row + 0.5)};
    return row >= 0 && inside && h("i", {class: "finding-mark", style: box(place)});
  }

  #cellBox(column, row, x, y) {
    const {grid} = this.#props;
    const span = (start, stop) =>
      stop - start < 8 ? [(start + stop - 8) / 2, 8] : [start, stop - start - 1];
    const [left, width] = span(x(grid.first[column]), x(grid.next[column]));
    const [top, height] = span(y(row), y(row + 1));
    return {left, width, top, height};
  }

  /** Gives the worst cell in some columns and rows. */
  #worst([firstColumn, lastColumn], [firstRow, lastRow]) {
    const {grid} = this.#props;
    const order = isStatistic(grid.metric) ? this.#scale().rank : (x) => x;
    let worst = null;
    for (let column = Math.max(firstColumn, 0); column <= lastColumn; column++) {
      for (
        let row = Math.max(firstRow, 0);
        row <= Math.min(lastRow, this.#rows.length - 1);
        row++
      ) {
        for (const member of this.#rows[row].members) {
          const cell = column * grid.rows.length + member;
          const state = [grid.verdict[cell], order(grid.value[cell])];
          if (!worst || format.isWorse(state, worst.state))
            worst = {column, row, layer: grid.rows[member], state, value: grid.value[cell]};
        }
      }
    }
    return worst;
  }

  /** Gives the cell that a pixel shows. A fault that is too thin to hit draws the pointer to it. */
  #cellAt(event) {
    const {grid} = this.#props;
    if (!grid) return null;
    const [left, top] = pointer(event, this.#plot);
    const {x, y} = this.#geometry();
    const columns = (reach) =>
      [left - reach, left + reach].map((pixel) => floorIndex(grid.first, x.invert(pixel)));
    const rows = (reach) => [top - reach, top + reach].map((pixel) => Math.floor(y.invert(pixel)));
    const [column] = columns(0);
    if (column < 0 || x(grid.next[column]) < left - REACH) return null;
    const narrow = x(grid.next[column]) - x(grid.first[column]) < 2 * REACH;
    const thin = y(1) - y(0) < 2 * REACH;
    const under = this.#worst(columns(0), rows(thin ? 0.5 : 0));
    const near = this.#worst(columns(narrow ? REACH : REACH / 2), rows(thin ? REACH : 0));
    return near && format.isFault(near.state[0]) && !format.isFault(under?.state[0]) ? near : under;
  }

  #hover(event) {
    const cell = this.#cellAt(event);
    if (!cell) return this.#leave();
    const {x, y} = this.#geometry();
    const {grid} = this.#props;
    const {title, text} = METRICS[grid.metric];
    const isCheck = !isStatistic(grid.metric);
    this.#mark("hovered-cell", this.#cellBox(cell.column, cell.row, x, y));
    showTooltip(event, cell.layer.name, [
      isCheck && [format.NOUNS[cell.layer.part], `${cell.layer.index}, ${cell.layer.kind}`],
      stepsLine(grid, cell.column),
      isCheck && ["verdict", format.VERDICTS[cell.state[0]] ?? "not in this check"],
      Number.isNaN(cell.value)
        ? !isCheck && [title.toLowerCase(), "not logged"]
        : [title.toLowerCase(), text(cell.value)],
    ]);
  }

  #mark(kind, lengths) {
    Object.assign(this.#pointerMark, {className: kind, hidden: false}).style.cssText = box(lengths);
  }

  #leave() {
    this.#drag = null;
    this.#pointerMark.hidden = true;
    hideTooltip();
  }

  #press(event) {
    if (event.button !== 0 || !this.#props.grid) return;
    this.#plot.setPointerCapture(event.pointerId);
    const from = pointer(event, this.#plot);
    this.#drag = {
      from,
      pans: event.shiftKey,
      moved: false,
      steps: this.#props.steps,
      ...this.#geometry(),
    };
  }

  /** Gives the dragged box. One that is flat, or narrow, leaves the other axis as it is. */
  #brush(event) {
    const {from, width, height} = this.#drag;
    return pointer(event, this.#plot).map((to, axis) => {
      const size = [width, height][axis];
      return Math.abs(to - from[axis]) < DRAG_FROM
        ? [0, size]
        : [from[axis], clamp(to, 0, size)].sort((a, b) => a - b);
    });
  }

  #dragTo(event) {
    const drag = this.#drag;
    const [dx, dy] = pointer(event, this.#plot).map((to, axis) => to - drag.from[axis]);
    drag.moved ||= Math.max(Math.abs(dx), Math.abs(dy)) >= DRAG_FROM;
    if (!drag.moved) return;
    hideTooltip();
    if (drag.pans) {
      this.#pointerMark.hidden = true;
      this.#look(
        [-dx, drag.width - dx].map(drag.x.invert),
        [-dy, drag.height - dy].map(drag.y.invert),
      );
    } else {
      const [[left, right], [top, bottom]] = this.#brush(event);
      this.#mark("brush", {left, top, width: right - left, height: bottom - top});
    }
  }

  #release(event) {
    const drag = this.#drag;
    if (drag?.moved && !drag.pans) {
      const [across, down] = this.#brush(event);
      this.#look(across.map(drag.x.invert), down.map(drag.y.invert));
    } else if (drag && !drag.moved) {
      const [cell, {first, last}] = [this.#cellAt(event), this.#props.grid];
      if (cell) this.#handlers.onSelect(cell.layer.name, first[cell.column], last[cell.column]);
    }
    this.#leave();
  }

  /** A pinch arrives as a wheel with Ctrl. A plain wheel is left to scroll the page. */
  #wheel(event) {
    if (!(event.ctrlKey || event.metaKey || event.altKey) || !this.#props.grid) return;
    event.preventDefault();
    this.zoom(2 ** clamp(event.deltaY / 120, -1, 1), pointer(event, this.#plot));
  }

  #key(event) {
    const stride = event.shiftKey ? 10 : 1;
    const moveRow = (by) =>
      this.#chooseRow(clamp(this.#selectedRow() + by, 0, this.#rows.length - 1));
    const action = {
      ArrowLeft: () => this.#handlers.onMoveStep(-stride),
      ArrowRight: () => this.#handlers.onMoveStep(stride),
      Home: () => this.#handlers.onMoveStep(-Infinity),
      End: () => this.#handlers.onMoveStep(Infinity),
      ArrowUp: () => moveRow(-stride),
      ArrowDown: () => moveRow(stride),
      "+": () => this.zoom(0.5),
      "=": () => this.zoom(0.5),
      "-": () => this.zoom(2),
      0: this.#handlers.onReset,
    }[event.key];
    if (!action || !this.#rows.length || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }

  /** Chooses a row's layer: of a folded row, the worst at the chosen step. */
  #chooseRow(place) {
    const {grid, selected} = this.#props;
    const column = floorIndex(grid.first, selected?.step ?? Infinity);
    const {name} =
      this.#worst([column, column], [place, place])?.layer ??
      grid.rows[this.#rows[place].members[0]];
    // Keys can come faster than frames, and the next one must start from here.
    if (selected) this.#props = {...this.#props, selected: {...selected, layer: name}};
    this.#revealRow(place);
    this.#handlers.onLayer(name);
  }
}
