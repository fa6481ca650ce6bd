// `useChat` without React, for tests/server/frontends. Usage: node ai_sdk_chat.mjs ai6
// Each line of input is the body of an async function, and gets one line of JSON in answer.
import { createInterface } from "node:readline";

const ai = await import(process.argv[2]);

class State {
  status = "ready";
  error = undefined;
  constructor(messages) {
    this.messages = messages;
  }
  pushMessage = (message) => (this.messages = [...this.messages, this.snapshot(message)]);
  popMessage = () => (this.messages = this.messages.slice(0, -1));
  replaceMessage = (at, message) => (this.messages = this.messages.with(at, this.snapshot(message)));
  snapshot = (value) => structuredClone(value);
}

class Chat extends ai.AbstractChat {}

// Do what a page does as it loads: read the history, and make a chat of it.
async function open(api, { headers, body, ended }) {
  const history = await (await fetch(`${api}/chat/messages`, { headers })).json();
  const page = { toolCalls: [], posts: 0, finished: undefined };
  if (history.messages.length) await ai.validateUIMessages({ messages: history.messages });
  page.chat = new Chat({
    id: "chat",
    state: new State(history.messages),
    transport: new ai.DefaultChatTransport({
      api,
      headers,
      body,
      prepareReconnectToStreamRequest: () => (ended ? { api: `${api}/chat/stream?ended=true` } : {}),
      fetch: (url, request) => {
        page.posts += request.method === "POST";
        return fetch(url, request);
      },
    }),
    onToolCall: ({ toolCall }) => void page.toolCalls.push(toolCall),
    onFinish: ({ finishReason }) => (page.finished = finishReason),
    sendAutomaticallyWhen: (state) =>
      ai.lastAssistantMessageIsCompleteWithApprovalResponses(state) ||
      ai.lastAssistantMessageIsCompleteWithToolCalls(state),
  });
  return page;
}

async function until(condition) {
  const deadline = Date.now() + 40_000;
  while (!condition()) {
    if (Date.now() > deadline) throw new Error(`It never came true: ${condition}`);
    await new Promise((resolve) => setTimeout(resolve, 2));
  }
}

let page;
const AsyncFunction = (async () => {}).constructor;
const scope = {
  until,
  load: async (api, options) => {
    await page?.chat.stop();
    page = await open(api, options);
  },
  shows: (text) => until(() => JSON.stringify(page.chat.messages).includes(text)),
  // Do something after which the client posts by itself, and wait for that response to end.
  andSend: async (action) => {
    const before = page.posts;
    await action();
    await until(() => page.posts > before && ["ready", "error"].includes(page.chat.status));
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  try {
    const run = new AsyncFunction("chat", ...Object.keys(scope), JSON.parse(line));
    await run(page?.chat, ...Object.values(scope));
    const { chat, ...seen } = page;
    const { status, messages } = chat;
    console.log(JSON.stringify({ status, messages, error: chat.error?.message, ...seen }));
  } catch (error) {
    console.log(JSON.stringify({ crash: String(error.stack) }));
  }
}
