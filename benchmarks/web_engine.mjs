// One engine for web.py. The arguments are the engine's module, the model, and a JSON file of inputs and dimensions.
// It prints its first output. Then for each line of input, which gives milliseconds, it runs so long and prints the times.
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";

const [module, model, file] = process.argv.slice(2), engine = await import(module);
const { inputs, dims: freeDimensionOverrides } = JSON.parse(readFileSync(file));
const ARRAYS = { float32: Float32Array, int64: BigInt64Array };

let session, tensor;
if (engine.load) {
  session = await engine.load(model);
  tensor = (_, data, dims) => ({ data, dims });
} else {
  engine.env.wasm.numThreads = 1;
  const options = { executionProviders: ["wasm"], freeDimensionOverrides };
  session = await engine.InferenceSession.create(readFileSync(model), options);
  tensor = (type, data, dims) => new engine.Tensor(type, data, dims);
}
const feeds = {};
for (const [name, type, dims, text] of inputs)
  feeds[name] = tensor(type, new ARRAYS[type](new Uint8Array(Buffer.from(text, "base64")).buffer), dims);

const [{ data }] = Object.values(await session.run(feeds));
console.log(Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("base64"));
for await (const line of createInterface(process.stdin)) {
  const times = [], end = performance.now() + Number(line);
  for (let start; (start = performance.now()) < end || !times.length; times.push(performance.now() - start))
    await session.run(feeds);
  console.log(JSON.stringify(times));
}
