// Shows whole call stacks, from the table that page.go writes.

const stackTable = JSON.parse(document.getElementById("stacks").textContent);

function stackList(index) {
  const list = element("ol", { className: "stack" });
  for (const id of stackTable.Stacks[index]) {
    const { Function: name, Full, Where, Telling } = stackTable.Frames[id];
    list.append(element("li", { className: Telling ? "telling" : "", title: Full ?? "" }, name + " ", element("small", {}, Where)));
  }
  return list;
}

// Fills a panel with a title, some lines of text and a stack.
function showChosen(panel, title, lines, stack) {
  const list = stackList(stack);
  const first = list.querySelector(".telling");
  panel.hidden = false;
  panel.scrollTop = 0;
  panel.replaceChildren(element("p", {}, title), element("p", {}, lines.join("\n")), list);
  // The telling frames of a C++ stack may be far down, so they are repeated above it.
  if ([...list.children].indexOf(first) > 4) {
    const telling = element("ol", { className: "stack" });
    list.querySelectorAll(".telling").forEach((frame) => {
      telling.append(Object.assign(frame.cloneNode(true), { value: [...list.children].indexOf(frame) + 1 }));
    });
    list.before(telling, element("p", { className: "note" }, `All ${list.children.length} frames:`));
  }
}

function fillStacksWhenOpened() {
  for (const details of document.querySelectorAll("details[data-stack]")) {
    details.addEventListener("toggle", () => details.append(stackList(details.dataset.stack)), { once: true });
  }
}
