// Turns the mouse and the keyboard into calls on a Timeline.

function navigateByMouse(chart, timeline) {
  const { moments, bytes } = timeline.view;
  const tip = chart.querySelector(".tip");
  const place = (event) => {
    const box = timeline.bands.canvas.getBoundingClientRect();
    return { x: event.clientX - box.left, y: event.clientY - box.top, width: box.width, height: box.height };
  };
  let drag = null;

  chart.addEventListener("wheel", (event) => {
    const { x, y, width, height } = place(event);
    const pixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
    const factor = Math.exp(((event.deltaY || event.deltaX) * pixels) / -400);
    if (event.shiftKey) bytes.zoom(factor, 1 - y / height);
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) moments.pan((event.deltaX * pixels) / width);
    else if (factor < 1 && moments.span === moments.whole) return; // the page scrolls on
    else moments.zoom(factor, x / width);
    event.preventDefault();
    tip.hidden = true;
    timeline.redraw();
  }, { passive: false });

  chart.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    drag = { last: place(event), moved: false };
    chart.setPointerCapture(event.pointerId);
  });
  chart.addEventListener("pointermove", (event) => {
    const now = place(event);
    tip.hidden = drag !== null;
    if (!drag) return showTip(tip, timeline.describeAt(now.x, now.y), now);
    drag.moved ||= Math.hypot(now.x - drag.last.x, now.y - drag.last.y) > 3;
    if (!drag.moved) return;
    moments.pan((drag.last.x - now.x) / now.width);
    bytes.pan((now.y - drag.last.y) / now.height);
    drag.last = now;
    timeline.redraw();
  });
  chart.addEventListener("pointerup", () => {
    if (drag && !drag.moved) timeline.chooseAt(drag.last.x, drag.last.y);
  });
  chart.addEventListener("lostpointercapture", () => (drag = null));
  chart.addEventListener("pointerleave", () => (tip.hidden = true));
}

function showTip(tip, text, { x, y, width, height }) {
  tip.textContent = text;
  tip.style.left = margin.left + x + "px";
  tip.style.top = margin.top + y + "px";
  tip.style.translate = `${x > width / 2 ? "calc(-100% - 12px)" : "12px"} ${y > height / 2 ? "calc(-100% - 12px)" : "12px"}`;
}

function navigateByKeys(chart, buttons, timeline) {
  const { moments, bytes } = timeline.view;
  // One press moves by an event or, where events are finer than that, by a few pixels.
  const step = (direction) => timeline.goTo(timeline.moment + direction * Math.max(1, Math.round((4 * moments.span) / timeline.bands.width)));
  const zoom = (factor) => moments.zoom(factor, moments.shareOf(timeline.moment + 0.5));
  const zoomSizes = (factor) => bytes.zoom(factor, bytes.shareOf(timeline.chosenHeight()));
  const actions = {
    ArrowLeft: () => step(-1),
    ArrowRight: () => step(1),
    ArrowUp: () => timeline.chooseNeighbour(1),
    ArrowDown: () => timeline.chooseNeighbour(-1),
    ShiftArrowLeft: () => moments.pan(-0.2),
    ShiftArrowRight: () => moments.pan(0.2),
    ShiftArrowUp: () => bytes.pan(0.2),
    ShiftArrowDown: () => bytes.pan(-0.2),
    Home: () => timeline.goTo(0),
    End: () => timeline.goTo(Infinity),
    "+": () => zoom(2),
    "=": () => zoom(2),
    "-": () => zoom(0.5),
    "]": () => zoomSizes(2),
    "[": () => zoomSizes(0.5),
    0: () => [moments, bytes].forEach((range) => range.showAll()),
    p: () => timeline.goToNext("peak"),
    f: () => timeline.goToNext("failure"),
    c: () => timeline.goToNext("capture"),
  };
  const act = (key) => {
    actions[key]();
    timeline.redraw();
  };
  chart.addEventListener("keydown", (event) => {
    const key = event.shiftKey && event.key.startsWith("Arrow") ? "Shift" + event.key : event.key;
    const browsersOwn = (event.ctrlKey || event.metaKey || event.altKey) && !event.getModifierState("AltGraph");
    if (browsersOwn || !Object.hasOwn(actions, key)) return;
    event.preventDefault();
    act(key);
  });
  for (const button of buttons) button.addEventListener("click", () => act(button.dataset.key));
}
