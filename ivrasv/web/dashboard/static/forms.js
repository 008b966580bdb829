// Ignores the second click of a double click on a button. It can arrive after the next page has loaded,
// where another button may be under the pointer.

document.addEventListener(
  "click",
  (event) => {
    if (event.detail < 2 || !event.target.closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);
