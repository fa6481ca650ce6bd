"""The share of prompt tokens that a real server caches, for both kinds of memory."""

import argparse
import secrets

import anyio

from runtime import Agent, OpenAIChat, RollingSummary, SlidingWindow, open_runtime

THINGS = ("lamp", "kettle", "chair", "rug", "clock", "mirror", "vase")


async def converse(args, memory):
    model = OpenAIChat(args.model, base_url=args.url, max_tokens=args.max_tokens)
    # A new first word, so that nothing cached by an earlier run counts.
    system = f"{secrets.token_hex(2)}. You keep a shop's orders. Answer in a few words."
    async with open_runtime(Agent(model, system=system, memory=memory), storage="memory://") as rt:
        chat = rt.scope("bench", "u1").session("chat")
        questions = (f"Order {n} is a {THINGS[n % len(THINGS)]}." for n in range(args.turns))
        return [(await chat.send(question)).usage for question in questions]


async def compare(args):
    for name, memory in (
        ("SlidingWindow", SlidingWindow(28)),
        ("RollingSummary", RollingSummary()),
    ):
        usages = await converse(args, memory)
        cached = sum(usage.cached_tokens for usage in usages)
        sent = sum(usage.input_tokens for usage in usages)
        print(f"{name}: {cached} of {sent} prompt tokens cached, {cached / sent:.0%}")
        print("  by turn:", *(f"{usage.cached_tokens}/{usage.input_tokens}" for usage in usages))


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("url", help="an OpenAI-compatible server that reports cached tokens")
    options.add_argument("--model", required=True)
    options.add_argument("--turns", type=int, default=40)
    options.add_argument("--max-tokens", type=int, default=8)
    anyio.run(compare, options.parse_args())


if __name__ == "__main__":
    main()
