import { useChat } from "@ai-sdk/react";
import { DefaultChatTransport } from "ai";
import { useEffect } from "react";
import { createRoot } from "react-dom/client";

const api = "/api/v1/ai-sdk";
const id = "demo";
const transport = new DefaultChatTransport({
  api,
  headers: { "X-AI-SDK-Version": "7" },
  // A reply that ended while we were away is replayed too.
  prepareReconnectToStreamRequest: () => ({ api: `${api}/${id}/stream?ended=true` }),
});
const isRunning = (messages) => messages.at(-1)?.metadata?.status === "running";

function Chat({ history }) {
  const { messages, status, error, sendMessage, regenerate, resumeStream } = useChat({
    id,
    transport,
    messages: history,
    resume: isRunning(history),
  });

  // The connection broke, but the turn goes on. Each failed try brings a new error.
  const isCutOff = status === "error" && isRunning(messages);
  useEffect(() => {
    if (!isCutOff) return;
    const timer = setTimeout(resumeStream, 1000);
    return () => clearTimeout(timer);
  }, [isCutOff, error, resumeStream]);

  const isBusy = isCutOff || status === "submitted" || status === "streaming";
  // The `stop` of useChat would only drop the connection, which cancels nothing.
  const stop = () => fetch(`${api}/${id}/stop`, { method: "POST" });

  return (
    <>
      {messages.map((message) => (
        <p key={message.id} className={message.role}>
          {message.parts.map((part) => (part.type === "text" ? part.text : ""))}
        </p>
      ))}
      <p role="status">{isCutOff ? "Reconnecting…" : error?.message}</p>
      <form action={(form) => void sendMessage({ text: form.get("text") })}>
        <input name="text" aria-label="Message" autoComplete="off" required />
        <button disabled={isBusy}>Send</button>
        <button type="button" disabled={!isBusy} onClick={stop}>
          Stop
        </button>
        <button type="button" disabled={isBusy || !messages.length} onClick={() => regenerate()}>
          Regenerate
        </button>
      </form>
    </>
  );
}

fetch(`${api}/${id}/messages`)
  .then((response) => response.json())
  .then(({ messages }) => {
    createRoot(document.querySelector("main")).render(<Chat history={messages} />);
  });
