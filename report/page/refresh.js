// Reloads a page that a running program serves, until the reader starts to explore it.

const refreshSeconds = 5;

function refreshWhileChecked(checkbox) {
  const pause = ({ type, target }) => {
    if (target.closest(type === "wheel" ? ".chart" : "article")) checkbox.checked = false; // elsewhere the wheel only scrolls
  };
  for (const type of ["pointerdown", "keydown", "wheel"]) addEventListener(type, pause, { capture: true, passive: true });
  // Each reload makes the program take a snapshot, so a hidden tab does not reload.
  const timer = setInterval(() => {
    if (!checkbox.checked || document.hidden) return;
    clearInterval(timer); // or a slow answer would be asked for again before it came
    location.reload();
  }, 1000 * refreshSeconds);
}
