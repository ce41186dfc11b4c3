// The labelling page's state, actions and rendering. page.py inlines it after class_names.js.
const getElement = (id) => document.getElementById(id);
const job = JSON.parse(getElement("job").textContent);
const { rows, noneLabel } = job;
const runClasses = job.classes.map(({ name }) => name);
const examples = new Map(job.classes.map(({ name, example }) => [name, example]));
const search = getElement("search"), dialog = getElement("confirm");
const DIGITS = [..."1234567890"];
const DOUBLE_CLICK_MS = 500, DOUBLE_CLICK_PIXELS = 30;
const hasShortcuts = runClasses.length <= DIGITS.length;

// State

// All pages of a run share `store`. `answers` is by image path, `savedNames` by CSV path, and
// `views` by page. A view's `index` is rows.length on the final screen.
let store = { answers: {}, savedNames: {}, views: {} };
let view, highlightedIndex = 0, currentClick = null, answerClick = null;

const getLabel = (row) => store.answers[row.path]?.label ?? null;
const isFinished = () => view.index === rows.length;
const getQuery = () => search.value.trim();

function findUnlabelledIndex(start = 0) {
  const index = rows.findIndex((row, index) => index >= start && getLabel(row) === null);
  return index < 0 ? rows.length : index;
}

/** Return the run's classes, then those that the user added. */
function listClasses() {
  const labels = Object.values(store.answers).map(({ label }) => label);
  return [...new Set([...runClasses, ...labels])].filter((name) => name !== noneLabel);
}

function loadState() {
  try {
    store = JSON.parse(localStorage.getItem(job.storageKey)) ?? store;
  } catch {
    // `storeState` reports that storage is unavailable.
  }
  view = store.views[job.pageId] ??= { index: findUnlabelledIndex(), history: [] };
  renderPage();
}

function storeState() {
  try {
    localStorage.setItem(job.storageKey, JSON.stringify(store));
  } catch {
    getElement("storage-warning").hidden = false;
  }
  renderPage();
}

// Actions

function showImage(index) {
  view.index = Math.max(0, index);
  search.value = "";
  search.blur();
  highlightedIndex = 0;
  storeState();
}

/** Set the current image's label, or remove it if `label` is null. */
function setLabel(label) {
  const { path, guess, purpose } = rows[view.index];
  if (label === null) delete store.answers[path];
  else store.answers[path] = { label, guess, purpose, csvPath: job.csvPath };
}

function pushHistory() {
  view.history.push([view.index, getLabel(rows[view.index])]);
}

function submitAnswer(label) {
  pushHistory();
  setLabel(label);
  answerClick = currentClick;
  // Otherwise the next Enter would press the focused class again.
  document.activeElement.blur();
  showImage(findUnlabelledIndex(view.index));
}

function clearAnswer() {
  pushHistory();
  setLabel(null);
  showImage(view.index);
}

function skipImage() {
  pushHistory();
  showImage(view.index + 1);
}

function undoAction() {
  if (!view.history.length) return;
  const [index, label] = view.history.pop();
  view.index = index;
  setLabel(label);
  showImage(index);
}

// The CSV

/** Return the page's rows, then the answers to images that only an earlier version of it had. */
function listCsvRows() {
  const paths = new Set(rows.map(({ path }) => path));
  const earlier = Object.entries(store.answers)
    .filter(([path, { csvPath }]) => csvPath === job.csvPath && !paths.has(path))
    .map(([path, answer]) => ({ ...answer, path }));
  return [...rows.map((row) => ({ ...row, label: getLabel(row) })), ...earlier];
}

/**
 * A browser renames a download whose name is taken, and does not tell the page. So the name has
 * a hash of the content, and any file of that name holds exactly these labels.
 */
function buildCsv() {
  // As `escape_cell`: the apostrophe keeps a spreadsheet from evaluating a name such as `=1+1`.
  const formatCell = (cell) => `"${cell.replace(/^(?='*[=+\-@\t\r])/, "'").replaceAll('"', '""')}"`;
  const csvRows = listCsvRows(), labelCount = csvRows.filter(({ label }) => label !== null).length;
  const lines = csvRows.map(({ path, label, guess, purpose }) =>
    [path, label ?? "", guess, purpose].map(formatCell).join(","));
  // The byte-order mark tells Excel that the text is UTF-8.
  const text = ["\ufeffpath,label,guess,purpose", ...lines, ""].join("\n");
  let hash = 0x811c9dc5; // FNV-1a.
  for (const byte of new TextEncoder().encode(text)) hash = Math.imul(hash ^ byte, 0x01000193) >>> 0;
  const name = `${job.csvStem}-${labelCount}-of-${csvRows.length}-${hash.toString(36)}.csv`;
  return { text, name, labelCount };
}

function saveCsv() {
  const { text, name } = buildCsv();
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  createElement("a", { href, download: name }).click();
  store.savedNames[job.csvPath] = name;
  storeState();
}

// Choosing a class

/** A class named by one letter or digit (`7`, `007`) has that key; the rest share the free digits. */
function assignShortcuts(names) {
  if (!hasShortcuts) return [];
  const own = runClasses.map((name) => /^0*([a-z0-9])$/i.exec(name)?.[1]);
  const free = DIGITS.filter((digit) => !own.includes(digit));
  return names.map((_, index) => (own[index] && own.indexOf(own[index]) === index ? own[index] : free.shift()));
}

function isNewName(name) {
  const taken = [...listClasses(), noneLabel, ...job.noneAliases, ...job.missingValues];
  return !taken.some((other) => normalizeName(other) === normalizeName(name));
}

/** Return the buttons that Enter can press during a search, in order. */
function listSearchResults() {
  if (!getQuery()) return [];
  const isNone = noneLabel.startsWith(toSearchText(search.value))
    || job.noneAliases.includes(normalizeName(search.value));
  return [
    ...searchNames(listClasses(), search.value).map(getClassButton),
    ...(isNone ? [getElement("none")] : []),
    ...(isNewName(getQuery()) ? [getElement("add")] : []),
  ];
}

function confirmNewClass() {
  const name = getQuery().normalize("NFC");
  const similar = findMisspeltName(name, listClasses())
    ?? (findMisspeltName(name, [noneLabel, "unknown"]) && noneLabel);
  dialog.querySelector("h2").textContent = similar ? `Did you mean “${similar}”?` : `Add the class “${name}”?`;
  dialog.querySelector("p").textContent = similar
    ? `muda adapt rejects “${name}” as a misspelling. For a different class, choose a more distinct name.`
    : `The next run will learn “${name}” from the images that you label with it.`;
  const configureButton = (id, text, label, hidden) => Object.assign(getElement(id), {
    textContent: text,
    hidden,
    onclick: () => { dialog.close(); submitAnswer(label); },
  });
  configureButton("confirm-similar", `Use “${similar}”`, similar, !similar);
  configureButton("confirm-new", `Add “${name}”`, name, Boolean(similar));
  dialog.showModal();
}

function acceptHighlighted() {
  const row = rows[view.index];
  if (getQuery()) listSearchResults()[highlightedIndex]?.click();
  else if (getLabel(row) !== null) skipImage();
  else if (row.guess) submitAnswer(row.guess);
}

function moveHighlight(step) {
  highlightedIndex = Math.max(0, Math.min(listSearchResults().length - 1, highlightedIndex + step));
  renderClasses();
}

/** Return the function that a key press calls, or undefined to leave the key to the browser. */
function findKeyAction(event) {
  const { key } = event, isTyping = event.target === search;
  if ((event.ctrlKey || event.metaKey) && !event.altKey) {
    return { z: isTyping || event.shiftKey ? undefined : undoAction, s: saveCsv }[key.toLowerCase()];
  }
  if (event.altKey) return undefined;
  if (key === "ArrowLeft" && !getQuery()) return () => showImage(view.index - 1);
  if (isFinished()) return undefined;
  if (key === "Enter") return event.target instanceof HTMLButtonElement ? undefined : acceptHighlighted;
  if (key === "ArrowRight" && !getQuery()) return skipImage;
  if (key === "ArrowDown" && getQuery()) return () => moveHighlight(1);
  if (key === "ArrowUp" && getQuery()) return () => moveHighlight(-1);
  if (isTyping) return undefined;
  if (hasShortcuts && !getQuery()) {
    const names = listClasses(), name = names[assignShortcuts(names).indexOf(key)];
    if (name !== undefined || key === "-") return () => submitAnswer(name ?? noneLabel);
  }
  if (key === "Delete") return getLabel(rows[view.index]) === null ? undefined : clearAnswer;
  if (/^(\S|Dead|Process)$/u.test(key)) search.focus();
  return undefined;
}

function handleKeyDown(event) {
  currentClick = null;
  if (event.isComposing) return;
  const action = dialog.open ? undefined : findKeyAction(event);
  // A key that is held down must not label images that nobody has seen.
  const isSuppressed = event.repeat && !event.key.startsWith("Arrow");
  if (action || (isSuppressed && event.key === "Enter")) event.preventDefault();
  if (!isSuppressed) action?.();
}

/** Drop the second click of a double click or tap on an answer, whatever is under it by then. */
function filterClick(event) {
  if (!event.detail) return; // From the keyboard.
  const { x, y, timeStamp } = event;
  const isRepeat = answerClick
    && (event.detail === 2 || timeStamp - answerClick.timeStamp < DOUBLE_CLICK_MS)
    && Math.hypot(x - answerClick.x, y - answerClick.y) < DOUBLE_CLICK_PIXELS;
  // After a click, Enter should do what the page shows, and not press the same button again.
  event.target.closest("button")?.blur();
  if (isRepeat) event.stopPropagation();
  else [currentClick, answerClick] = [{ x, y, timeStamp }, null];
}

// Rendering

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function getClassButton(name) {
  if (!classButtons.has(name)) {
    const parts = [createElement("kbd", {}), createElement("span", {}, name)];
    if (examples.get(name)) parts.push(createElement("img", { src: examples.get(name), alt: "" }));
    const className = runClasses.includes(name) ? "" : "new";
    classButtons.set(name, createElement("button", { className, onclick: () => submitAnswer(name) }, ...parts));
  }
  return classButtons.get(name);
}

function renderPage() {
  const labelCount = rows.filter((row) => getLabel(row) !== null).length;
  const skippedCount = rows.length - labelCount, earlierCount = listCsvRows().length - rows.length;
  getElement("count").textContent = `${labelCount} of ${rows.length} labelled`
    + (earlierCount ? `, and ${earlierCount} from an earlier page` : "");
  getElement("progress").firstChild.style.width = `${(100 * labelCount) / rows.length}%`;
  getElement("editor").hidden = isFinished();
  getElement("finish").hidden = !isFinished();
  getElement("finish").querySelector("h2").textContent =
    skippedCount ? `${labelCount} labelled, ${skippedCount} skipped` : "All labelled";
  getElement("revisit").hidden = !skippedCount;
  getElement("back").disabled = view.index === 0;
  getElement("undo").disabled = getElement("finish-undo").disabled = !view.history.length;
  tiles.forEach((tile, index) => {
    const label = getLabel(rows[index]);
    tile.lastChild.textContent = tile.title = label ?? index + 1;
    tile.classList.toggle("labelled", label !== null);
    tile.setAttribute("aria-current", index === view.index);
  });
  renderSaveStatus();
  if (!isFinished()) renderImage(rows[view.index]);
}

function renderSaveStatus() {
  const savedName = store.savedNames[job.csvPath], { name, labelCount } = buildCsv();
  getElement("saved").hidden = savedName !== name;
  getElement("stale").hidden = !savedName || savedName === name;
  getElement("saved-count").textContent = `${labelCount} label${labelCount === 1 ? "" : "s"}`;
  getElement("saved-name").textContent = getElement("stale-name").textContent = savedName;
}

function renderImage(row) {
  const label = getLabel(row);
  Object.assign(getElement("image"), { src: row.uri, hidden: !row.uri, className: row.isSmall ? "small" : "" });
  Object.assign(getElement("error"), { textContent: `Cannot show this image: ${row.error}.`, hidden: !row.error });
  getElement("caption").textContent = `${view.index + 1} of ${rows.length} · ${row.path.split(/[\\/]/).pop()}`;
  getElement("answer").hidden = label === null;
  getElement("answer-label").textContent = label;
  getElement("guess").hidden = label !== null || !row.guess;
  getElement("guess").lastChild.textContent = `Agree with the model: ${row.guess}`;
  getElement("question").hidden = label !== null || Boolean(row.guess);
  getElement("question").textContent = row.purpose === "measure"
    ? "This image measures accuracy. Answer even if it is hard."
    : "Which class is this?";
  getElement("skip").lastChild.textContent = label === null ? "Skip" : "Next";
  getElement("none").setAttribute("aria-pressed", label === noneLabel);
  renderClasses();
}

function renderClasses() {
  const names = listClasses(), shortcuts = assignShortcuts(names), list = getElement("classes");
  names.forEach((name, index) => {
    getClassButton(name).firstChild.textContent = shortcuts[index] ?? "";
    getClassButton(name).setAttribute("aria-pressed", name === getLabel(rows[view.index]));
  });
  const results = listSearchResults(), addButton = getElement("add");
  const visible = searchNames(names, search.value).map(getClassButton);
  // Reinserting the same buttons would remove the keyboard focus from them.
  if (visible.length !== list.children.length || visible.some((button, index) => button !== list.children[index])) {
    list.replaceChildren(...visible);
  }
  addButton.hidden = !results.includes(addButton);
  addButton.firstChild.textContent = `Add a new class: ${getQuery()}`;
  getElement("no-match").hidden = !getQuery() || results.length > 0;
  getElement("editor").classList.toggle("searching", Boolean(getQuery()));
  for (const button of [...classButtons.values(), getElement("none"), addButton]) {
    button.classList.toggle("highlighted", button === results[highlightedIndex]);
  }
  const selected = list.querySelector(getQuery() ? ".highlighted" : "[aria-pressed=true]");
  if (selected) list.scrollTop = selected.offsetTop - (list.clientHeight - selected.offsetHeight) / 2;
}

// Initialisation

const classButtons = new Map();
const tiles = rows.map((row, index) => {
  const onclick = () => { showImage(index); scrollTo(0, 0); };
  return createElement("button", { onclick }, createElement("img", { src: row.uri, alt: "" }), createElement("span", {}));
});
getElement("gallery").append(...tiles);
getElement("none").firstChild.hidden = !hasShortcuts;
search.oninput = () => { highlightedIndex = 0; renderClasses(); };
const clickHandlers = {
  guess: () => submitAnswer(rows[view.index].guess),
  none: () => submitAnswer(noneLabel),
  add: confirmNewClass,
  clear: clearAnswer,
  skip: skipImage,
  back: () => showImage(view.index - 1),
  revisit: () => showImage(findUnlabelledIndex()),
  undo: undoAction,
  save: saveCsv,
  "finish-undo": undoAction,
  "finish-save": saveCsv,
  "confirm-cancel": () => { dialog.close(); search.focus(); },
};
for (const [id, handler] of Object.entries(clickHandlers)) getElement(id).onclick = handler;
addEventListener("keydown", handleKeyDown);
addEventListener("click", filterClick, { capture: true });
addEventListener("storage", loadState);
loadState();
