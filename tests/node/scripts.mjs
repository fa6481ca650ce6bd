// Lets a Python test drive a client. Each line of input is the body of an async function, and gets
// one line of JSON in answer.
import { createInterface } from "node:readline";

const AsyncFunction = (async () => {}).constructor;

export async function until(condition) {
  const deadline = Date.now() + 40_000;
  while (!condition()) {
    if (Date.now() > deadline) throw new Error(`It never came true: ${condition}`);
    await new Promise((resolve) => setTimeout(resolve, 2));
  }
}

// `names` gives what a script may use, and `state` what is answered after it.
export async function serve(names, state) {
  for await (const line of createInterface({ input: process.stdin })) {
    try {
      const scope = names();
      await new AsyncFunction(...Object.keys(scope), JSON.parse(line))(...Object.values(scope));
      console.log(JSON.stringify(state()));
    } catch (error) {
      console.log(JSON.stringify({ crash: String(error.stack) }));
    }
  }
}
