// The real `HttpAgent`, for tests/server/frontends. Usage: node ag_ui_agent.mjs
import { HttpAgent } from "@ag-ui/client";

import { serve, until } from "./scripts.mjs";

let agent, events, running, error;

const scope = {
  until,
  open: (url, headers) => {
    agent?.abortRun();
    agent = new HttpAgent({ url, headers, threadId: "chat" });
    events = [];
  },
  // Begin a run. `finish` waits for its end.
  start: (parameters) => {
    const seen = (events = []);
    error = undefined;
    const onEvent = ({ event }) => void seen.push(event);
    running = agent.runAgent(parameters, { onEvent }).catch((thrown) => (error = String(thrown)));
  },
  finish: () => running,
  shows: (text) => until(() => JSON.stringify(agent.messages).includes(text)),
};

await serve(
  () => ({ agent, ...scope }),
  () => ({ messages: agent.messages, events, error }),
);
