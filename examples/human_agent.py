"""A support bot hands a customer over to a person, and later takes the conversation back.

While a person has the conversation, both sides' messages are appended, so no model is called. The
bot then knows what was said, and by whom. The model is scripted, so this needs no key.
"""

import anyio

from runtime import Agent, Role, Session, SessionKey, ToolContext, open_runtime
from runtime.testing import ScriptedModel, ToolCall

# Which conversations a person has. A real desk keeps this with its tickets.
with_a_person: set[SessionKey] = set()


async def hand_over(reason: str, ctx: ToolContext) -> str:
    """Pass the conversation to a person."""
    with_a_person.add(ctx.key)
    print(f"[A ticket for the desk: {reason}]")
    return "A person will take over."


def script(prompt):
    if prompt.messages[-1].role is Role.TOOL:
        return "I am getting a colleague for you."
    promises = [each.text for each in prompt.messages if each.author == "Sam"]
    if promises:
        return f"This is what my colleague wrote. {promises[-1]}"
    return ToolCall("c1", "hand_over", '{"reason": "A lamp arrived broken."}')


async def from_customer(chat: Session, message_id: str, text: str) -> None:
    if chat.key in with_a_person:
        # False for a redelivery, which the desk has already been shown.
        if await chat.append([{"role": "user", "content": text}], request_id=message_id):
            print(f"To the desk: {text}")
    elif not (reply := await chat.send(text, request_id=message_id, on_busy="merge")).is_repeat:
        print(f"To the customer: {reply.text}")


async def from_desk(chat: Session, message_id: str, name: str, text: str) -> None:
    message = {"role": "assistant", "content": text}
    if await chat.append([message], author=name, request_id=message_id):
        print(f"To the customer, from {name}: {text}")


async def main() -> None:
    agent = Agent(ScriptedModel(script), tools=[hand_over])
    async with open_runtime(agent, storage="memory://") as rt:
        chat = rt.scope("acme", "ann").session("support")
        await from_customer(chat, "m1", "My lamp arrived broken. I want a person.")
        for _ in range(2):  # The second delivery changes nothing.
            await from_customer(chat, "m2", "It is order 42.")
            await from_desk(chat, "d1", "Sam", "Sorry! A new lamp will reach you on Friday.")

        with_a_person.remove(chat.key)
        await from_customer(chat, "m3", "When was the new one coming?")
        assert "Friday" in (await chat.history())[-1].text


if __name__ == "__main__":
    anyio.run(main)
