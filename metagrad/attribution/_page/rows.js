// Search and page through the rows. Their text only ever reaches the page as `textContent`.
(() => {
  const root = document.currentScript.parentElement;
  const { rows, scores } = JSON.parse(root.querySelector(".data").textContent);
  const [query, order, search, back, place, on] = root.querySelector(".controls").children;
  const words = rows.map(([name, turns]) => [name, ...turns.map((x) => x[1])].join("\n").toLowerCase());
  const SIZE = 20;
  let page = 0;

  function add(parent, tag, className, text = "") {
    return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
  }

  function show() {
    const own = scores[query.selectedIndex];
    const sign = [1, -1, 0][order.selectedIndex];
    const wanted = search.value.toLowerCase().trim();
    const found = [...rows.keys()].filter((n) => words[n].includes(wanted));
    found.sort((a, b) => sign * (own[a] - own[b]));
    const pages = Math.max(1, Math.ceil(found.length / SIZE));
    place.textContent = `page ${page + 1} of ${pages}, ${found.length} rows`;
    back.disabled = page === 0;
    on.disabled = page === pages - 1;
    const body = root.querySelector("tbody");
    body.replaceChildren();
    for (const n of found.slice(page * SIZE, (page + 1) * SIZE)) {
      const line = add(body, "tr", "");
      add(line, "td", "", rows[n][0]);
      add(line, "td", "", (own[n] > 0 ? "+" : "") + own[n]);
      const cell = add(line, "td", "text");
      for (const [speaker, text, kind] of rows[n][1]) {
        const turn = add(cell, "div", kind);
        if (speaker) add(turn, "span", "speaker", speaker);
        add(turn, "div", "", text).dir = "auto";
      }
    }
  }

  for (const control of [query, order, search]) control.oninput = () => { page = 0; show(); };
  back.onclick = () => { page -= 1; show(); };
  on.onclick = () => { page += 1; show(); };
  show();
})();
