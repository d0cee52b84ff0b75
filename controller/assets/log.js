// Renders a range of a job's log, and loads more lines on scroll, on search and while the job runs.
(() => {
  const PAGE_SIZE = 500;
  const MAX_RENDERED_LINES = 3000;
  const POLL_INTERVAL_MS = 700;
  const MARGIN_PX = 400;

  /** An error response from the controller, e.g. for a deleted log. */
  class ApiError extends Error {}

  const section = document.getElementById("log");
  const viewport = document.getElementById("lines");
  const statusLabel = document.getElementById("log-place");
  const searchInput = section?.querySelector("input");
  if (section && viewport && statusLabel && searchInput?.form)
    initLogViewer(section, viewport, statusLabel, searchInput, searchInput.form);

  /**
   * Converts `text` with ANSI colour codes to spans. Other escape sequences are removed.
   * @param {string} text
   */
  function renderAnsiText(text) {
    let colour = "";
    let isBold = false;
    // biome-ignore lint/suspicious/noControlCharactersInRegex: the pattern must match ESC
    return text.split(/\x1b\[([\d;?]*[A-Za-z])/).flatMap((segment, index) => {
      if (index % 2 === 0) {
        const span = document.createElement("span");
        span.className = `${colour} ${isBold ? "bold" : ""}`;
        span.textContent = segment;
        return segment ? [span] : [];
      }
      const codes = segment.endsWith("m") ? segment.slice(0, -1).split(";").map(Number) : [];
      // The values after 38 or 48 are extended colour parameters, not SGR codes.
      const extendedIndex = codes.findIndex((code) => code === 38 || code === 48);
      for (const code of extendedIndex < 0 ? codes : codes.slice(0, extendedIndex)) {
        if (code === 0 || code === 39) colour = "";
        if (code === 0 || code === 1 || code === 22) isBold = code === 1;
        if ((code >= 30 && code <= 37) || (code >= 90 && code <= 97)) colour = `ansi-${code % 10}`;
      }
      return [];
    });
  }

  /**
   * @param {string} text
   * @param {number} lineNumber
   */
  function renderLine(text, lineNumber) {
    const [, marker = "", content] = /^(?:##\[(\w+)\])?(.*)/s.exec(text) ?? [];
    const line = document.createElement(marker === "group" ? "summary" : "div");
    const link = document.createElement("a");
    const body = document.createElement("code");
    line.id = `L${lineNumber}`;
    line.className = `line mark-${text.startsWith("==> ") ? "step" : marker}`;
    link.href = `#L${lineNumber}`;
    link.tabIndex = -1;
    link.dataset.number = String(lineNumber);
    body.append(...renderAnsiText(content));
    line.append(link, body);
    return line;
  }

  /**
   * @param {HTMLElement} section
   * @param {HTMLElement} viewport
   * @param {HTMLElement} statusLabel
   * @param {HTMLInputElement} searchInput
   * @param {HTMLFormElement} form
   */
  function initLogViewer(section, viewport, statusLabel, searchInput, form) {
    /** @type {string[]} */
    let lines = [];
    let [firstLine, totalLines, targetLine] = [1, 0, 0];
    /**
     * The open state of each group that the user has toggled, keyed by the ID of its first line.
     * @type {Map<string, boolean>}
     */
    const groupStates = new Map();
    let taskQueue = Promise.resolve();

    /** @param {() => Promise<void>} task */
    const enqueueTask = (task) => {
      taskQueue = taskQueue.then(task).catch((error) => {
        statusLabel.textContent = error instanceof ApiError ? error.message : "cannot be loaded";
      });
      return taskQueue;
    };
    const getDistanceToBottom = () =>
      viewport.scrollHeight - viewport.scrollTop - viewport.clientHeight;

    /**
     * @param {Record<string, string | number>} query
     * @returns {Promise<{first: number, lines: string[], total: number, target: number | null}>}
     */
    async function fetchLines(query) {
      const fields = Object.entries({ count: PAGE_SIZE, ...query }).map(([key, value]) => [
        key,
        `${value}`,
      ]);
      const response = await fetch(`${section.dataset.source}?${new URLSearchParams(fields)}`);
      const page = await response.json();
      if (!response.ok) throw new ApiError(page.message);
      totalLines = page.total;
      return page;
    }

    function renderLines() {
      const fragment = document.createDocumentFragment();
      /** @type {HTMLDetailsElement | null} */
      let currentGroup = null;
      for (const [index, text] of lines.entries()) {
        const line = renderLine(text, firstLine + index);
        if (line.matches(".mark-group")) {
          const group = fragment.appendChild(document.createElement("details"));
          group.open = groupStates.get(line.id) ?? true;
          line.onclick = () => groupStates.set(line.id, !group.open);
          currentGroup = group;
        } else if (line.matches(".mark-step")) {
          currentGroup = null;
        }
        (currentGroup ?? fragment).append(line);
        if (firstLine + index === targetLine) {
          line.ariaCurrent = "true";
          if (currentGroup) groupStates.set(currentGroup.children[0].id, true);
        }
        // A complete group is collapsed unless `groupStates` overrides it.
        if (currentGroup && line.matches(".mark-endgroup")) {
          currentGroup.open = groupStates.get(currentGroup.children[0].id) ?? false;
          currentGroup = null;
        }
      }
      viewport.replaceChildren(fragment);
      statusLabel.textContent = totalLines
        ? `${totalLines.toLocaleString("en")} lines`
        : "is empty";
    }

    /** @param {Record<string, string | number>} query */
    async function showRange(query) {
      const page = await fetchLines(query);
      if (query.search && page.target === null) {
        if (query.from !== 1) return showRange({ ...query, from: 1 });
        statusLabel.textContent = "contains no match";
        return;
      }
      [lines, firstLine, targetLine] = [page.lines, page.first, page.target ?? 0];
      renderLines();
      const line = document.getElementById(`L${targetLine}`);
      viewport.scrollTop = line
        ? line.offsetTop - viewport.clientHeight / 4
        : viewport.scrollHeight;
      if (line) section.scrollIntoView({ block: "nearest" });
    }

    /** Loads the adjacent page if the scroll position is within `MARGIN_PX` of either end. */
    async function loadAdjacentPage() {
      const isAtEnd = getDistanceToBottom() < 4 && firstLine + lines.length > totalLines;
      const shouldPrepend =
        viewport.scrollTop < MARGIN_PX &&
        firstLine > 1 &&
        !(isAtEnd && lines.length >= MAX_RENDERED_LINES);
      if (!shouldPrepend && getDistanceToBottom() > MARGIN_PX) return;
      const count = shouldPrepend ? Math.min(PAGE_SIZE, firstLine - 1) : PAGE_SIZE;
      const page = await fetchLines({
        from: shouldPrepend ? firstLine - count : firstLine + lines.length,
        count,
      });
      if (!page.lines.length) return;
      if (isAtEnd && !shouldPrepend && page.first + PAGE_SIZE <= totalLines) return showRange({});
      const anchor = [...viewport.children].find(
        (child) => child.getBoundingClientRect().bottom > viewport.getBoundingClientRect().top,
      );
      const id = anchor?.id || anchor?.children[0].id || "";
      const getAnchorTop = () => document.getElementById(id)?.getBoundingClientRect().top ?? 0;
      const previousTop = getAnchorTop();
      const mergedLines = shouldPrepend ? [...page.lines, ...lines] : [...lines, ...page.lines];
      lines = shouldPrepend
        ? mergedLines.slice(0, MAX_RENDERED_LINES)
        : mergedLines.slice(-MAX_RENDERED_LINES);
      firstLine = shouldPrepend ? page.first : firstLine + mergedLines.length - lines.length;
      renderLines();
      viewport.scrollTop =
        isAtEnd && !shouldPrepend
          ? viewport.scrollHeight
          : viewport.scrollTop + getAnchorTop() - previousTop;
    }

    function navigateToHash() {
      const [, kind, position] = /^#([LB])(\d{1,15})$/.exec(location.hash) ?? [];
      enqueueTask(() => showRange(kind ? { [kind === "L" ? "around" : "offset"]: position } : {}));
    }

    async function pollLog() {
      const isLive = document.getElementById("page")?.hasAttribute("data-live");
      await enqueueTask(loadAdjacentPage);
      if (isLive) setTimeout(pollLog, POLL_INTERVAL_MS);
    }

    viewport.onscrollend = () => enqueueTask(loadAdjacentPage);
    form.onsubmit = (event) => {
      event.preventDefault();
      if (searchInput.value)
        enqueueTask(() => showRange({ search: searchInput.value, from: targetLine + 1 }));
    };
    addEventListener("hashchange", navigateToHash);
    // Clicking the link to the current hash fires no `hashchange` event.
    addEventListener("click", ({ target: link }) => {
      if (link instanceof HTMLAnchorElement && link.hash && link.href === location.href)
        navigateToHash();
    });
    navigateToHash();
    pollLog();
  }
})();
