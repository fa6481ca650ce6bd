// `useChat` without React, for tests/server/frontends. Usage: node ai_sdk_chat.mjs ai6
import { serve, until } from "./scripts.mjs";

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

let page;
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

await serve(
  () => ({ chat: page?.chat, ...scope }),
  () => {
    const { chat, ...seen } = page;
    return { status: chat.status, messages: chat.messages, error: chat.error?.message, ...seen };
  },
);
