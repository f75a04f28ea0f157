// Lets the user choose a block of the map.

function setUpBlocks(section) {
  const panel = section.querySelector(".chosen");
  for (const blocks of section.querySelectorAll(".blocks")) {
    walkWithArrows(blocks);
    const choose = ({ target }) => {
      if (!target.dataset.stack) return;
      const [title, ...lines] = target.title.split("\n");
      markCurrent(section, target);
      blocks.after(panel);
      showChosen(panel, title, lines, target.dataset.stack);
    };
    blocks.addEventListener("click", choose);
    // A click also focuses, and moving the panel then would move the block from under the pointer.
    blocks.addEventListener("focusin", (event) => event.target.matches(":focus-visible") && choose(event));
  }
}
