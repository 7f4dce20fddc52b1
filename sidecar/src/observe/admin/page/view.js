// What every part of the page needs.
//
// All is built from text nodes, so a name can never become markup. Nodes are changed in place and only where they differ,
// which is quick and leaves the reader's selection alone.

const UNKNOWN = "–";

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function set(node, property, value) {
  if (node[property] !== value) node[property] = value;
}

function write(node, text, className = node.className) {
  if (node.firstChild) set(node.firstChild, "data", text);
  else if (text) node.append(text);
  set(node, "className", className);
}

const known = (format) => (value) => (Number.isFinite(value) ? format(value) : UNKNOWN);
const digits = (least, most) =>
  known(new Intl.NumberFormat("en", { minimumFractionDigits: least, maximumFractionDigits: most }).format);
const [count, tenths, decimal] = [digits(0, 0), digits(1, 1), digits(0, 2)];
const percent = known((value) => `${Math.round(100 * value)}%`);
const time = known((ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${tenths(ms / 1000)} s`));
const clock = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" }).format;

/** Where the reader's selection begins. To ask for it in the middle of an update would make the browser lay the page out. */
let selected = null;

function noteSelection() {
  selected = getSelection().isCollapsed ? null : getSelection().anchorNode;
}

document.addEventListener("selectionchange", noteSelection);

/** A list of children of `parent`, each of which lives as long as its key does. */
class KeyedList {
  #views = new Map();

  /** `create` makes a view: a `node`, and a function `draw` that is given its item. */
  constructor(parent, key, create) {
    Object.assign(this, { parent, key, create });
  }

  draw(items) {
    const keys = items.map(this.key);
    const views = new Map(keys.map((key, index) => [key, this.#views.get(key) ?? this.create(items[index])]));
    this.#views.forEach((view, key) => views.has(key) || view.node.remove());
    this.#views = views;
    keys.forEach((key, index) => views.get(key).draw(items[index]));
    this.#arrange([...views.values()].map((view) => view.node));
  }

  /** Moving a node would take its selection or its focus away, so the others move around that one. */
  #arrange(nodes) {
    const inUse = [selected, document.activeElement];
    const pinned = nodes.find((node) => inUse.some((used) => node.contains(used)));
    let next = this.parent.tHead ? this.parent.tHead.nextSibling : this.parent.firstChild;
    for (const node of nodes) {
      const isInPlace = node === next || node === pinned || (node === next?.nextSibling && next !== pinned);
      if (isInPlace) next = node.nextSibling;
      else this.parent.insertBefore(node, next);
    }
  }
}

/** A cell whose text, and perhaps whose class, come from an item. */
function textCell(className, text, style = () => "") {
  const content = element("span");
  return { node: element("td", className, content), draw: (item) => write(content, text(item), style(item)) };
}

/** A cell as wide as its table, whose text wraps within the window. */
function wideCell(content) {
  content.classList.add("wide");
  return Object.assign(element("td", "", content), { colSpan: 99 });
}

/** The row of an item, with a cell for each column. */
function tableRow(className, columns) {
  const cell = (column) => column.cell?.() ?? textCell(column.className, column.text, column.style);
  const cells = columns.map(cell);
  return {
    node: element("tr", className, ...cells.map(({ node }) => node)),
    draw: (item) => cells.forEach(({ draw }) => draw(item)),
  };
}

/**
 * A table with a group of rows for each item.
 *
 * A column has a `title`, the `source` of its figures, a `className`, and either a `text` for an item or its own `cell`.
 */
class Table {
  #titles;
  #list;
  #empty = element("div", "quiet");

  constructor(node, key, create, heading = (column) => column.title) {
    Object.assign(this, { node, key, create, heading });
    node.createTFoot().append(element("tr", "", wideCell(this.#empty)));
  }

  draw(columns, items, ifEmpty = "") {
    const titles = JSON.stringify(columns.map((column) => column.title));
    if (titles !== this.#titles) {
      this.#titles = titles;
      const heading = (column) => element("th", column.className, this.heading(column), element("small", "", column.source ?? ""));
      this.node.tHead.replaceChildren(element("tr", "", ...columns.map(heading)));
      this.#list?.draw([]);
      this.#list = new KeyedList(this.node, this.key, (item) => this.create(columns, item));
    }
    this.#list.draw(items);
    write(this.#empty, ifEmpty);
    set(this.node.tFoot, "hidden", items.length > 0);
  }
}
