// Makes elements, and lets the keyboard walk a group of them.

// Children that are strings become text, so users' names are never markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Marks one of a container's elements as the chosen one, or none.
function markCurrent(container, chosen) {
  container.querySelector("[aria-current]")?.removeAttribute("aria-current");
  chosen?.setAttribute("aria-current", "true");
}

// Makes a container's buttons one stop for Tab, among which the arrow keys move.
function walkWithArrows(container) {
  container.addEventListener("keydown", (event) => {
    const buttons = [...container.querySelectorAll("button")];
    const at = buttons.indexOf(event.target);
    const next = { ArrowRight: at + 1, ArrowDown: at + 1, ArrowLeft: at - 1, ArrowUp: at - 1, Home: 0, End: buttons.length - 1 }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    buttons[next]?.focus();
  });
  container.addEventListener("focusin", ({ target }) => {
    if (target.tagName !== "BUTTON") return;
    container.querySelector("[tabindex='0']")?.setAttribute("tabindex", "-1");
    target.tabIndex = 0;
  });
  enterAtFirstButton(container);
}

function enterAtFirstButton(container) {
  container.querySelector("button")?.setAttribute("tabindex", "0");
}
