// Serves the requests of device.mjs, as the worker of c/device.c does.
//
// Blocks of memory lie in the harness, which is c/harness.c built for WebAssembly. A candidate kernel is a shared
// library in that same memory. A whole model has a memory of its own, and runs through the loader that ships with it.
import { parentPort, workerData } from "node:worker_threads";
import { inflateRawSync } from "node:zlib";
import { ownCalls } from "./device_calls.mjs";

const ALLOCATE = 0, LOAD = 1, FIND = 2, FREE = 3, CALL = 4; // requests
const ANSWERED = 0, NO_MEMORY = 1, NOT_LOADED = 2; // replies
const PAGE_BYTES = 4096, STACK_BYTES = 1 << 20, ANSWER_BYTES = 64;
const HARNESS_FUNCTIONS = 64, KERNEL_FUNCTIONS = 16; // at most, whose addresses are taken

const loader = await import(`data:text/javascript,${encodeURIComponent(workerData.loader)}`);
const table = new WebAssembly.Table({ element: "anyfunc", initial: HARNESS_FUNCTIONS });
const { instance: { exports: harness } } = await WebAssembly.instantiate(Buffer.from(workerData.harness, "base64"), {
  env: { __indirect_function_table: table },
  host: { milliseconds: () => performance.now() },
  wasi_snapshot_preview1: new Proxy({}, { get: () => () => 0 }),
});
harness._initialize();

const view = (address, length) => new Uint8Array(harness.memory.buffer, address, length);
const stackTop = allocate(STACK_BYTES).address + STACK_BYTES;
const stack = new WebAssembly.Global({ value: "i32", mutable: true }, stackTop);
const calls = ownCalls(loader), blocks = [];

// Returns a block of zeros, or of `content`.
function allocate(bytes, content) {
  const mapping = bytes < 2 ** 31 ? harness.malloc(bytes + PAGE_BYTES) >>> 0 : 0;
  if (!mapping) return { failure: NO_MEMORY, message: `cannot allocate ${bytes} bytes of WebAssembly's memory` };
  const address = Math.ceil(mapping / PAGE_BYTES) * PAGE_BYTES;
  if (content) view(address, bytes).set(content);
  else view(address, bytes).fill(0);
  return { address, read: () => view(address, bytes), release: () => harness.free(mapping) };
}

// Loads a kernel by WebAssembly's convention for dynamic linking. Its only data is its array of functions.
function loadKernel(content) {
  const data = allocate(4 * KERNEL_FUNCTIONS), first = table.grow(KERNEL_FUNCTIONS);
  const release = () => {
    data.release();
    for (let n = 0; n < KERNEL_FUNCTIONS; n++) table.set(first + n, null);
  };
  const places = { __memory_base: data.address, __table_base: first };
  const env = { ...harness, ...places, __indirect_function_table: table, __stack_pointer: stack };
  try {
    const { exports } = new WebAssembly.Instance(new WebAssembly.Module(content), { env });
    exports.__wasm_apply_data_relocs?.();
    return { exports, base: data.address, release };
  } catch (error) {
    release();
    return { failure: NOT_LOADED, message: error.message };
  }
}

function load(content) {
  const isKernel = Buffer.from(content.subarray(0, 32)).includes("dylink.0");
  if (isKernel) return loadKernel(content);
  const isModule = Buffer.from(content.subarray(0, 4)).toString() === "\0asm";
  return isModule ? { model: content } : { failure: NOT_LOADED, message: "it is not WebAssembly" };
}

// Each of a model's functions stands for the model itself.
function find({ failure, message, model, exports, base }, name) {
  if (failure || model) return { failure, message, model };
  return name in exports ? { address: base + exports[name].value } : { failure: NOT_LOADED, message: `no ${name}` };
}

// The content is the words, then the positions of those that are block numbers, and then the function's name.
async function call(blockWords, content) {
  const [length] = new BigInt64Array(content.buffer, 0, 1), count = 1 + Number(length);
  const words = Array.from(new BigInt64Array(content.buffer, 0, count + blockWords));
  const name = Buffer.from(content.subarray(8 * words.length)).toString();
  for (const place of words.splice(count)) words[place] = blocks[words[place]];
  const lacking = words.find((word) => word.failure);
  if (lacking) return { kind: lacking.failure, status: 0, answer: Buffer.from(lacking.message) };
  const [status, answer] = name in calls ? await calls[name](words.slice(1)) : callHarness(name, words);
  return { kind: ANSWERED, status, answer };
}

function callHarness(name, words) {
  const given = new Uint8Array(BigInt64Array.from(words, (word) => BigInt(word.address ?? word)).buffer);
  const both = [allocate(given.length, given), allocate(ANSWER_BYTES)];
  const result = [harness[name](both[0].address, both[1].address), both[1].read().slice()];
  both.forEach((block) => block.release());
  return result;
}

async function serve({ kind, number, first, second, content }) {
  if (kind === CALL) return call(second, content);
  if (kind === ALLOCATE) blocks[number] = allocate(first, content.length ? inflateRawSync(content) : undefined);
  if (kind === LOAD) blocks[number] = load(content);
  if (kind === FIND) blocks[number] = find(blocks[first], Buffer.from(content).toString());
  if (kind === FREE) {
    blocks[number].release?.();
    blocks[number] = undefined;
  }
}

// A trap is left uncaught, and so ends this thread.
parentPort.on("message", async (request) => parentPort.postMessage(await serve(request)));
