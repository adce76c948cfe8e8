// Fits Sphinx's search to a reader who pastes an error message.
document.addEventListener("DOMContentLoaded", () => {
  if (typeof Scorer === "undefined") return; // not the search page

  // Every word must match, and the reader's ports and time-outs are not those of our headings.
  const split = splitQuery;
  splitQuery = (query) => {
    const words = split(query).filter((word) => !/^\d/.test(word));
    return words.length ? words : split(query);
  };
  Scorer.score = ([page, , , , score]) => score + (page.startsWith("docs/symptoms/") ? 10 : 0);
});
