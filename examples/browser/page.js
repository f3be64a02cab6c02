const [query, text, results, status] = ["query", "text", "results", "status"].map((id) => document.getElementById(id));
const worker = new Worker("worker.js", { type: "module" });
let isStale = false;

// One request is in flight at a time, so fast typing builds up no queue.
function search() {
  isStale = results.ariaBusy === "true";
  if (isStale) return;
  const lines = text.value.split("\n").map((line) => line.trim()).filter(Boolean);
  results.ariaBusy = "true";
  worker.postMessage({ query: query.value, lines: query.value.trim() ? lines : [] });
}

function show({ lines, scores, runs, milliseconds }) {
  const ranked = lines.map((line, n) => [line, scores[n]]).sort((a, b) => b[1] - a[1]);
  results.replaceChildren(...ranked.map(([line, score]) => {
    const row = document.getElementById("row").content.cloneNode(true);
    row.querySelector("span").textContent = line;
    row.querySelector("b").textContent = score.toFixed(2);
    row.querySelector("li").style.setProperty("--score", Math.max(score, 0));
    return row;
  }));
  if (runs) status.textContent = `Read ${runs} new sentence${runs > 1 ? "s" : ""} in ${milliseconds.toFixed(0)} ms.`;
}

function finish(answer) {
  results.ariaBusy = "false";
  if (answer.error) status.textContent = `The model cannot run: ${answer.error}`;
  else show(answer);
  if (isStale) search();
}

worker.onmessage = ({ data }) => finish(data);
worker.onerror = () => finish({ error: "its worker did not start; open this page through serve.py" });
query.oninput = text.oninput = search;
search();
