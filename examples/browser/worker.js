// Runs the model, so that the page stays responsive. It takes { query, lines }, and answers with each line's score.
import { load } from "./model.mjs";
import { makeTokenizer } from "./tokenizer.js";

const ready = Promise.all([load(), fetch("vocab.txt").then(async (file) => makeTokenizer(await file.text()))]);
let known = new Map(); // the embeddings of the last request's sentences

// A sentence's embedding is the mean of its tokens' vectors, scaled to a length of 1.
function embed(session, ids) {
  const tensor = (values) => ({ data: BigInt64Array.from(values, BigInt), dims: [1, ids.length] });
  const { data, dims } = session.run({
    input_ids: tensor(ids),
    attention_mask: tensor(ids.map(() => 1)),
    token_type_ids: tensor(ids.map(() => 0)),
  }).last_hidden_state;
  const sum = new Float32Array(dims[2]);
  data.forEach((value, n) => (sum[n % sum.length] += value));
  const length = Math.hypot(...sum);
  return sum.map((value) => value / length);
}

onmessage = async ({ data: { query, lines } }) => {
  try {
    const [session, tokenize] = await ready, start = performance.now();
    const sentences = [...new Set([query, ...lines])], runs = sentences.filter((each) => !known.has(each)).length;
    known = new Map(sentences.map((each) => [each, known.get(each) ?? embed(session, tokenize(each))]));
    const wanted = known.get(query);
    const scores = lines.map((line) => known.get(line).reduce((sum, value, n) => sum + value * wanted[n], 0));
    postMessage({ lines, scores, runs, milliseconds: performance.now() - start });
  } catch (error) {
    postMessage({ error: error.message });
  }
};
