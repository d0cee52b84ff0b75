// Sorts tables, switches heat maps, and refreshes live pages.
(() => {
  const REFRESH_INTERVAL_MS = 2000;

  /**
   * The sort order of each table, keyed by table ID.
   * @type {Map<string, {column: number, isDescending: boolean}>}
   */
  const sortOrders = new Map();

  /** @param {HTMLTableElement} table */
  function sortTable(table) {
    const order = sortOrders.get(table.id);
    if (!order) return;
    /** @param {HTMLTableRowElement} row */
    const getSortKey = (row) => {
      const cell = row.cells[order.column];
      return cell.dataset.sort === undefined ? cell.textContent.trim() : Number(cell.dataset.sort);
    };
    const rows = [...table.tBodies[0].rows].map((row) => ({ row, key: getSortKey(row) }));
    const sign = order.isDescending ? -1 : 1;
    rows.sort((a, b) => sign * (Number(a.key > b.key) - Number(a.key < b.key)));
    for (const { row } of rows) table.tBodies[0].append(row);
    for (const headerCell of table.rows[0].cells) {
      const direction = order.isDescending ? "descending" : "ascending";
      headerCell.ariaSort = headerCell.cellIndex === order.column ? direction : null;
    }
  }

  /** @param {HTMLTableElement} table */
  function makeSortable(table) {
    for (const headerCell of table.rows[0].querySelectorAll("th")) {
      const column = headerCell.cellIndex;
      const button = document.createElement("button");
      button.id = `${table.id}-by-${column}`;
      button.className = "borderless";
      button.textContent = headerCell.textContent;
      button.onclick = () => {
        const previousOrder = sortOrders.get(table.id);
        const isTimeColumn = headerCell.classList.contains("time");
        const isDescending =
          previousOrder?.column === column ? !previousOrder.isDescending : isTimeColumn;
        sortOrders.set(table.id, { column, isDescending });
        sortTable(table);
      };
      headerCell.replaceChildren(button);
    }
    sortTable(table);
  }

  /** @param {HTMLSelectElement} select */
  function showHeatMap(select) {
    select
      .closest("section")
      ?.querySelectorAll(".map")
      .forEach((map, index) => {
        map.toggleAttribute("hidden", index !== select.selectedIndex);
      });
  }

  /** @param {HTMLElement} page */
  function initControls(page) {
    for (const table of page.querySelectorAll("table")) {
      if (table.classList.contains("sortable")) makeSortable(table);
    }
    for (const select of page.querySelectorAll("select")) {
      select.onchange = () => showHeatMap(select);
      showHeatMap(select);
    }
  }

  /**
   * Replaces `page` with `newPage`, preserving selected options, open `<details>` and focus.
   * @param {HTMLElement} page
   * @param {HTMLElement} newPage
   */
  function replacePage(page, newPage) {
    for (const control of newPage.querySelectorAll("select[id], details[id]")) {
      const oldControl = document.getElementById(control.id);
      if (control instanceof HTMLSelectElement && oldControl instanceof HTMLSelectElement) {
        control.value = oldControl.value;
        control.selectedIndex = Math.max(control.selectedIndex, 0);
      } else if (oldControl?.hasAttribute("open")) {
        control.toggleAttribute("open", true);
      }
    }
    const focusedId = page.contains(document.activeElement) && document.activeElement?.id;
    initControls(newPage);
    page.replaceWith(newPage);
    if (focusedId) document.getElementById(focusedId)?.focus({ preventScroll: true });
  }

  async function refreshPage() {
    const page = document.getElementById("page");
    if (!page?.hasAttribute("data-live")) return;
    const isInUse = page.querySelector(":active") || getSelection()?.isCollapsed === false;
    const response =
      document.hidden || isInUse ? null : await fetch(location.href).catch(() => null);
    if (response?.ok) {
      const newDocument = new DOMParser().parseFromString(await response.text(), "text/html");
      const newPage = newDocument.getElementById("page");
      document.title = newDocument.title;
      if (newPage) replacePage(page, document.adoptNode(newPage));
    }
    setTimeout(refreshPage, REFRESH_INTERVAL_MS);
  }

  initControls(document.body);
  setTimeout(refreshPage, REFRESH_INTERVAL_MS);
})();
