// Keeps a page up to date in place, shows times in the reader's zone, and handles keys and buttons.
"use strict";

(() => {
  const root = document.documentElement;
  const banner = document.getElementById("stale");
  const REFRESH_LIMIT_MS = 25000;
  const FORM_FIELDS = "input, select";
  let updated = new Date();

  function timeText(date, isDated = false) {
    const now = new Date();
    const isToday = !isDated && date.toDateString() === now.toDateString();
    return date.toLocaleString(undefined, {
      year: date.getFullYear() === now.getFullYear() ? undefined : "numeric",
      ...(isToday ? { second: "2-digit" } : { month: "short", day: "numeric" }),
      hour: "2-digit",
      minute: "2-digit",
      hourCycle: "h23",
    });
  }

  function localise(page) {
    for (const time of page.querySelectorAll("time")) {
      time.title = time.textContent;
      time.textContent = timeText(new Date(time.dateTime), "dated" in time.dataset);
    }
    for (const field of page.querySelectorAll("input[data-seconds]")) {
      const date = new Date(field.dataset.seconds * 1000);
      const wallClock = new Date(date - date.getTimezoneOffset() * 60000);
      field.setAttribute("value", wallClock.toISOString().slice(0, 16));
    }
    for (const zone of page.querySelectorAll(".zone")) {
      zone.textContent = Intl.DateTimeFormat().resolvedOptions().timeZone;
    }
  }

  const keyOf = (node) => `${node.nodeName} ${node.id ?? ""} ${node.dataset?.key ?? ""}`;

  // Changes only what differs, so that the focus, the scroll, what is typed and what is open stay.
  function morph(old, fresh) {
    if (old.nodeType !== Node.ELEMENT_NODE) {
      // Text that is being copied stays as it is.
      const isSelected = () => !getSelection().isCollapsed && getSelection().containsNode(old, true);
      if (old.data !== fresh.data && !isSelected()) old.data = fresh.data;
      return;
    }
    const isInUse = old.matches(FORM_FIELDS) && old.form?.contains(document.activeElement);
    if (old.matches(".plot") || isInUse) return;
    for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (name === "open" || value === old.getAttribute(name)) continue;
      if (value === null) old.removeAttribute(name);
      else old.setAttribute(name, value);
    }
    const spare = Map.groupBy(old.childNodes, keyOf);
    const children = [...fresh.childNodes].map((child) => {
      const match = spare.get(keyOf(child))?.shift();
      if (match) morph(match, child);
      return match ?? child;
    });
    for (const gone of [...spare.values()].flat()) {
      for (const plot of gone.querySelectorAll?.(".plot") ?? []) window.Plotly?.purge(plot);
      gone.remove();
    }
    children.forEach((child, at) => {
      if (old.childNodes[at] !== child) old.insertBefore(child, old.childNodes[at] ?? null);
    });
  }

  function setStale(problem, isSignedOut = false) {
    root.classList.toggle("is-stale", Boolean(problem));
    banner.hidden = !problem;
    const text = `Not updated since ${timeText(updated)}. ${problem}`;
    const said = banner.querySelector("span");
    if (said.textContent !== text) said.textContent = text;
    banner.querySelector("a").hidden = !isSignedOut;
  }

  async function refresh() {
    let response, page;
    try {
      response = await fetch(location.href, {
        headers: { "X-Heliostat-Refresh": "1" },
        redirect: "manual",
        signal: AbortSignal.timeout(REFRESH_LIMIT_MS),
      });
      page = new DOMParser().parseFromString(await response.text(), "text/html");
    } catch {
      return setStale("The web server does not answer. This page keeps trying.");
    }
    // A single-sign-on proxy redirects once its session has ended.
    if (response.status === 401 || response.type === "opaqueredirect") {
      return setStale("You are no longer signed in.", true);
    }
    const [old, fresh] = [document, page].map((each) => each.getElementById("page"));
    const problem = page.getElementById("problem")?.textContent;
    if (!fresh || (response.status >= 500 && !document.getElementById("problem"))) {
      const why = problem ?? `The web server answers with status ${response.status}.`;
      return setStale(`${why} This page keeps trying.`);
    }
    setStale("");
    const focused = document.activeElement;
    localise(fresh);
    morph(old, fresh);
    // A row that has moved loses the focus.
    if (focused !== document.activeElement) focused.focus({ preventScroll: true });
    document.title = page.title;
    updated = new Date();
    await drawCharts();
  }

  async function keepRefreshing() {
    const shown = () =>
      new Promise((resolve) => addEventListener("visibilitychange", resolve, { once: true }));
    let everyS;
    while ((everyS = Number(document.getElementById("page").dataset.refresh))) {
      const waitS = banner.hidden ? everyS : Math.min(everyS, 5);
      await new Promise((resolve) => setTimeout(resolve, waitS * 1000));
      if (document.hidden) await shown();
      await refresh();
    }
  }

  async function copy(button) {
    const code = button.parentElement.querySelector("pre");
    // Browsers offer the clipboard only over HTTPS and on loopback.
    if (!navigator.clipboard) return getSelection().selectAllChildren(code);
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  }

  function switchTheme() {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const other = (root.dataset.theme || system) === "dark" ? "light" : "dark";
    root.dataset.theme = other === system ? "" : other;
    localStorage.setItem("heliostat-theme", root.dataset.theme);
    drawCharts();
  }

  // `/` goes to the search field, and `j` and `k` to the next and the previous row.
  function onKey(event) {
    const opener = event.key === "Escape" && document.querySelector(".popover[open] > summary");
    if (opener) {
      opener.click();
      opener.focus();
    }
    if (event.target.matches(FORM_FIELDS) || event.ctrlKey || event.metaKey || event.altKey) return;
    let next = event.key === "/" && document.querySelector("input[type=search]");
    if (event.key === "j" || event.key === "k") {
      const rows = [...document.querySelectorAll("main tbody tr")];
      const links = rows.map((row) => row.querySelector("a")).filter((x) => x?.checkVisibility());
      next = links[links.indexOf(document.activeElement) + (event.key === "j" ? 1 : -1)];
    }
    if (next) {
      event.preventDefault();
      next.focus();
    }
  }

  // A URL has its times in UTC, so that it means the same to everyone, and no empty fields.
  // The browser's own submission would also change each line break in a name.
  function submitQuery(event) {
    const form = event.target;
    if (form.method !== "get") return;
    event.preventDefault();
    const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
    for (const field of form.querySelectorAll("input[type=datetime-local]")) {
      if (field.value) query.set(field.name, new Date(field.value).toISOString().slice(0, 16) + "Z");
    }
    location.assign(Object.assign(new URL(form.action), { search: query, hash: "" }));
  }

  addEventListener("keydown", onKey);
  addEventListener("submit", submitQuery);
  addEventListener("change", ({ target }) => target.matches("select") && target.form.requestSubmit());
  addEventListener("click", ({ target }) => {
    if (target.closest(".copy")) copy(target);
    if (target.closest("#theme")) switchTheme();
  });
  window.navigation?.addEventListener("navigate", ({ downloadRequest, hashChange }) => {
    root.classList.toggle("is-loading", downloadRequest === null && !hashChange);
  });
  addEventListener("pageshow", () => root.classList.remove("is-loading"));
  localise(document);
  keepRefreshing();
})();
