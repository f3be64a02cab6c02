// What can be called besides the harness: the functions of c/device_calls.c, which says what each takes and answers.
// Here a word is a BigInt or a block, and a function returns its status and its answer.

const STATUSES = { BAD_ARGUMENT: 1, BAD_VALUE: 2, NO_RESOURCES: 3, UNSUPPORTED: 4, BAD_FILE: 4 };
const NOTHING = new Uint8Array();

const bytesOf = (array) => new Uint8Array(array.buffer, array.byteOffset, array.byteLength);
const integers = (numbers) => bytesOf(BigInt64Array.from(numbers, BigInt));

export function ownCalls({ load, engineHas, BurnishError, TYPES }) {
  // Takes a run from the front of `words`.
  function takeRun(words) {
    const [, , { session }] = words.splice(0, 5), feeds = {};
    for (const { name, dtype } of session.inputs) {
      const [block, , rank] = words.splice(0, 3), data = new TYPES[dtype][1](block.read().slice().buffer);
      feeds[name] = { data, dims: words.splice(0, Number(rank)).map(Number) };
    }
    return [session, feeds];
  }

  const refusing = (action) => async (words) => {
    try {
      return [0, await action(words)];
    } catch (error) {
      if (error instanceof BurnishError) return [STATUSES[error.code], Buffer.from(error.message)];
      throw error;
    }
  };

  return {
    lacks_feature: ([name]) => [Number(!engineHas(Buffer.from(name.read().slice(0, -1)).toString())), NOTHING],

    create_session: refusing(async ([{ model }, , block]) => {
      block.session = await load(model);
      return integers([1]);
    }),

    destroy_session: refusing(([, block]) => {
      block.session = undefined;
      return NOTHING;
    }),

    run_model: refusing((words) => {
      const [session, feeds] = takeRun(words), results = session.run(feeds);
      const outputs = session.outputs.map(({ name }) => results[name]);
      return Buffer.concat(outputs.flatMap(({ data, dims }) => [integers(dims), bytesOf(data)]));
    }),

    time_model: refusing((words) => {
      const [session, feeds] = takeRun(words), times = [];
      session.run(feeds);
      const now = process.hrtime.bigint, end = now() + words[0];
      for (let start; (start = now()) < end || times.length < 2; times.push(now() - start)) session.run(feeds);
      return integers(times);
    }),

    profile_model: refusing((words) => {
      const [session, feeds] = takeRun(words);
      session.run(feeds);
      return bytesOf(session._profile(feeds, Number(words[0])));
    }),
  };
}
