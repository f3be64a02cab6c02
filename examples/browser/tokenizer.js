// BERT's uncased WordPiece tokenizer.
const LONGEST_WORD = 100, MOST_TOKENS = 256;
const ALONE = "\\p{P}!-/:-@\\[-`\\{-~\\p{Unified_Ideograph}"; // each of these characters is a word by itself
const WORD = new RegExp(`[${ALONE}]|[^${ALONE}\\s]+`, "gu");

/** Takes the text of vocab.txt, and returns a function from a sentence to its token ids. */
export function makeTokenizer(vocabulary) {
  const ids = new Map(vocabulary.split("\n").map((piece, id) => [piece, id]));

  // Takes the longest known piece again and again. All but the first are marked with ##.
  function pieces(word) {
    const found = [];
    for (let start = 0, end; start < word.length; start = end) {
      const piece = () => (start ? "##" : "") + word.slice(start, end);
      for (end = word.length; end > start && !ids.has(piece()); ) end--;
      if (end === start || word.length > LONGEST_WORD) return ["[UNK]"];
      found.push(piece());
    }
    return found;
  }

  return (sentence) => {
    const plain = sentence.toLowerCase().normalize("NFD").replace(/\p{Mn}|(?![\t\n\r])\p{C}/gu, "");
    const tokens = (plain.match(WORD) ?? []).flatMap(pieces).slice(0, MOST_TOKENS - 2);
    return ["[CLS]", ...tokens, "[SEP]"].map((token) => ids.get(token));
  };
}
