(() => {
  const all = (selector, root = document) => [...root.querySelectorAll(selector)];
  const lines = all("[data-statement]");
  const status = document.querySelector("[role=status]");
  const hint = status.textContent;
  let visited = -1;

  // Scrolls an element's pane and nothing else, which in a notebook would be the host's page.
  function reveal(element, always) {
    const pane = element.closest(".pane");
    const inner = element.getBoundingClientRect(), outer = pane.getBoundingClientRect();
    if (always || inner.top < outer.top || inner.bottom > outer.bottom) {
      pane.scrollTop += inner.top - outer.top - (always ? pane.clientHeight / 8 : pane.clientHeight / 4);
    }
  }

  function choose(statements, source) {
    for (const line of lines) {
      const chosen = statements.includes(line.dataset.statement);
      line.classList.toggle("marked", chosen);
      line.setAttribute("aria-pressed", chosen);
    }
    for (const element of all("[data-from]")) {
      element.classList.toggle("marked", element.dataset.from.split(" ").some((each) => statements.includes(each)));
    }
    for (const pane of all(".pane")) {
      const first = pane.querySelector(".marked");
      if (first && !pane.contains(source)) reveal(first);
    }
    const count = (selector) => all(`${selector}.marked`).length;
    const counts = `${count(".formula")} in the formulas, ${count("#cuda .line")} in the CUDA`;
    status.textContent = statements.length ? `Marked ${counts}. N: next mark` : hint;
    visited = -1;
  }

  function chooseLine(line) {
    for (const each of lines) each.tabIndex = each === line ? 0 : -1;
    line.focus();
    choose([line.dataset.statement], line);
  }

  function visit(step) {
    const starts = all("#cuda .marked").filter((line) => !line.previousElementSibling?.matches(".marked"));
    visited = (Math.max(visited, 0) + step + starts.length) % starts.length;
    if (starts.length) reveal(starts[visited], true);
  }

  document.addEventListener("click", ({ target }) => {
    const line = target.closest("[data-statement]"), made = target.closest("[data-from]:not(.step)");
    const kernel = target.closest("[data-kernel]")?.dataset.kernel;
    if (kernel) {
      const head = all("[data-head]").find((each) => each.dataset.head === kernel);
      reveal(head, true);
      head.closest(".pane").focus();
    } else if (line) {
      chooseLine(line);
    } else if (made && getSelection().isCollapsed) {
      choose(made.dataset.from.split(" "), made);
    }
  });

  document.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const at = lines.indexOf(event.target);
    const other = (line) => line.dataset.statement !== lines[at].dataset.statement;
    const moves = at < 0 ? {} : {
      ArrowDown: lines.slice(at).find(other) ?? lines[at],
      ArrowUp: lines.slice(0, at).findLast(other) ?? lines[at],
      Home: lines[0],
      End: lines.at(-1),
      Enter: lines[at],
      " ": lines[at],
    };
    if (moves[event.key]) chooseLine(moves[event.key]);
    else if (event.key === "Escape") choose([], null);
    else if (event.key.toLowerCase() === "n") visit(event.shiftKey ? -1 : 1);
    else return;
    event.preventDefault();
  });

  if (lines.length) lines[0].tabIndex = 0;
})();
