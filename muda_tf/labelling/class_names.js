// Searching class names, and checking a new one. The checks mirror muda_tf/data/labels.py.
"use strict";
const MIN_MISSPELLING_SIMILARITY = 0.8;
// A number or a single letter, which distinguishes `type 3` from `type 4` and `grade_a` from `_b`.
const ENUMERATOR = /\p{Nd}+|(?<![\p{L}\p{N}])[a-z](?![\p{L}\p{N}])/gu;

/** Return the form that all spellings of one class share. */
const normalizeName = (name) =>
  name.normalize("NFKC").trim().replace(/\s+/g, " ").toLowerCase().replace(/^0+(?=\d+$)/, "");

const toSearchText = (text) =>
  text.normalize("NFD").replace(/\p{M}/gu, "").toLowerCase().replaceAll("_", " ").trim();

/** Return the `names` that contain every word of `query`: exact matches first, then prefixes. */
function searchNames(names, query) {
  const text = toSearchText(query), words = text.split(/\s+/);
  if (!text) return names;
  const getRank = (name) => [
    name === query,
    name.normalize("NFC") === query.trim().normalize("NFC"),
    normalizeName(name) === normalizeName(query),
    toSearchText(name) === text,
    toSearchText(name).startsWith(text),
    true,
  ].indexOf(true);
  return names
    .filter((name) => words.every((word) => toSearchText(name).includes(word)))
    .sort((first, second) => getRank(first) - getRank(second));
}

/** Return the one of `names` that `candidate` is most probably a misspelling of, or undefined. */
function findMisspeltName(candidate, names) {
  const scores = names.map((name) => scoreMisspelling(candidate.toLowerCase(), name.toLowerCase()));
  return names[scores.indexOf(Math.max(MIN_MISSPELLING_SIMILARITY, ...scores))];
}

function scoreMisspelling(first, second) {
  if (first.replace(ENUMERATOR, "0") === second.replace(ENUMERATOR, "0")) return 0;
  const isAnagram = [...first].sort().join("") === [...second].sort().join("");
  const similarity = 2 * countMatches([...first], [...second]) / [...first, ...second].length;
  return Math.max(similarity, isAnagram ? MIN_MISSPELLING_SIMILARITY : 0);
}

/** Return the total length of the matching blocks that Python's `difflib` finds in two arrays. */
function countMatches(first, second) {
  let longest = { i: 0, j: 0, length: 0 };
  for (const i of first.keys()) {
    for (const j of second.keys()) {
      let length = 0;
      while (i + length < first.length && first[i + length] === second[j + length]) length++;
      if (length > longest.length) longest = { i, j, length };
    }
  }
  const { i, j, length } = longest;
  return length && length
    + countMatches(first.slice(0, i), second.slice(0, j))
    + countMatches(first.slice(i + length), second.slice(j + length));
}
