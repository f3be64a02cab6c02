// The program that makes Node a device. It speaks the protocol of c/device.c on its standard input and output.
//
// Its first line of input is JSON, with a token and what the worker needs. A worker thread serves the requests. When
// one traps or overruns its time, this thread says so, skips the input up to the next token, and starts another.
import { once } from "node:events";
import { constants } from "node:os";
import { setFlagsFromString } from "node:v8";
import { Worker } from "node:worker_threads";

const HEARTBEAT_MS = 2000, REPLY_MARK = 0x6275726e, REQUEST_WORDS = 5;
const CALL = 4, ENDED = 4; // a request, and a reply

if (parseInt(process.versions.node) === 20) setFlagsFromString("--experimental-wasm-relaxed-simd");

// Input is taken as soon as it comes, so that its end is seen even while a call runs.
const chunks = [];
process.stdin.on("data", (chunk) => chunks.push(chunk)).on("close", () => process.exit());
for (const stream of [process.stdin, process.stdout, process.stderr]) stream.on("error", () => process.exit());
setInterval(() => process.stderr.write("\0"), HEARTBEAT_MS);

async function receive(count) {
  const bytes = new Uint8Array(count);
  for (let done = 0; done < count; ) {
    if (!chunks.length) await once(process.stdin, "data");
    const chunk = chunks.shift(), used = chunk.copy(bytes, done);
    if (used < chunk.length) chunks.unshift(chunk.subarray(used));
    done += used;
  }
  return bytes;
}

// Returns the input that precedes the next `text`, and takes both.
async function receiveUpTo(text) {
  for (;;) {
    const all = Buffer.concat(chunks.splice(0)), at = all.indexOf(text);
    const rest = all.subarray(at < 0 ? 0 : at + text.length);
    if (rest.length) chunks.push(rest);
    if (at >= 0) return all.subarray(0, at);
    await once(process.stdin, "data");
  }
}

function reply({ kind, status, answer }) {
  process.stdout.write(new Uint8Array(BigInt64Array.from([REPLY_MARK, kind, status, answer.length], BigInt).buffer));
  process.stdout.write(answer);
}

// Passes requests to the worker until it fails, and returns the reply that says why.
async function serve(worker) {
  for (;;) {
    const header = new BigInt64Array((await receive(8 * REQUEST_WORDS)).buffer);
    const [kind, number, first, second, bytes] = Array.from(header, Number);
    const content = await receive(bytes);
    const limitMs = kind === CALL ? Math.min(Math.ceil(first / 1000), 2 ** 31 - 1) : 0;
    const signal = limitMs ? AbortSignal.timeout(limitMs) : undefined;
    worker.postMessage({ kind, number, first, second, content }, [content.buffer]);
    try {
      const [result] = await once(worker, "message", { signal });
      if (kind === CALL) reply(result);
    } catch (error) {
      const status = error.name === "AbortError" ? -constants.signals.SIGALRM : 1;
      return { kind: ENDED, status, answer: Buffer.from(String(error)) };
    }
  }
}

const { token, ...workerData } = JSON.parse(await receiveUpTo("\n"));
process.stdout.write(`${token} started\n`);
for (;;) {
  await receiveUpTo(token);
  const worker = new Worker(new URL("worker.mjs", import.meta.url), { workerData });
  const failure = await serve(worker);
  await worker.terminate();
  reply(failure);
}
