// What the reader has chosen. It is kept in the address, so that it outlives a reload and Back, and can be sent to others.

let settings = new URLSearchParams();
const inputs = ["pod-filter", "pick-search", "pick-only"];

/** The settings with some changed. An empty value removes one. */
function changed(changes) {
  const next = new URLSearchParams(settings);
  Object.entries(changes).forEach(([name, value]) => (value ? next.set(name, value) : next.delete(name)));
  return next;
}

function remember(changes) {
  settings = changed(changes);
  history.replaceState(null, "", `#${settings}`);
}

/** Takes the settings from the address. A value that its input cannot have is dropped. */
function readSettings() {
  settings = new URLSearchParams(location.hash.slice(1));
  for (const id of inputs) {
    byId(id).value = settings.get(id) ?? "";
    if (byId(id).selectedIndex < 0) byId(id).selectedIndex = 0;
    remember({ [id]: byId(id).value });
  }
}

/** `kind` is that of a table's rows. */
const openRows = (kind) => settings.getAll(`open-${kind}`);

function setOpen(kind, key, isOpen) {
  settings.delete(`open-${kind}`, key);
  if (isOpen) settings.append(`open-${kind}`, key);
  remember({});
}

/** A link within the page, which makes the changes that it is drawn with. */
function link(text) {
  const node = element("a", "", text);
  return { node, draw: (changes) => set(node, "href", new URL(`#${changed(changes)}`, location).href) };
}

/** A cell with the button that opens its row. */
function openerCell(kind, key, text, className = "") {
  const button = element("button", "opener");
  const draw = (item) => {
    write(button, text(item));
    set(button, "ariaExpanded", String(openRows(kind).includes(key(item))));
  };
  return { node: element("td", className, button), draw };
}

/** The row of an item, and below it the `details` while it is open. */
function openingRows(kind, key, columns, details) {
  const own = tableRow(`opens ${kind}`, columns);
  const node = element("tbody", "", own.node);
  let shown;
  own.node.addEventListener("click", () => {
    if (own.node.contains(selected)) return;
    setOpen(kind, key, !shown);
    document.dispatchEvent(new Event("settings"));
  });
  const draw = (item) => {
    own.draw(item);
    if (!openRows(kind).includes(key)) shown = shown?.node.remove();
    else if (!shown) node.append((shown = details()).node);
    shown?.draw(item);
  };
  return { node, draw };
}
