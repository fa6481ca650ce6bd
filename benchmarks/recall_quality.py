"""The share of each question's evidence that reaches the prompt, on LoCoMo's conversations.

Each line of the file has `messages` (`speaker`, `text`) and `questions` (`question`, and
`evidence`: indexes of messages). This measures retrieval, not answers.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import anyio

from runtime import Agent, LocalEmbeddings, Recall, RollingSummary, SlidingWindow, open_runtime
from runtime.testing import ScriptedModel


def flat(text):
    return " ".join(text.split())


async def measure(conversations, **options):
    shares = []
    async with open_runtime(Agent(ScriptedModel(), **options), storage="memory://") as rt:
        for number, conversation in enumerate(conversations):
            said = conversation["messages"]
            roles = {said[0]["speaker"]: "user"}
            chat = rt.scope("locomo", "reader").session(str(number))
            await chat.append(
                [{"role": roles.get(m["speaker"], "assistant"), "content": m["text"]} for m in said]
            )
            await chat.wait_until_indexed()
            for asked in conversation["questions"]:
                preview = await chat.preview(asked["question"])
                prompt = flat(" ".join(message.text for message in preview.messages))
                shares.append(fmean(flat(said[at]["text"]) in prompt for at in asked["evidence"]))
    return fmean(shares)


async def main(conversations, model):
    words = Recall(max_chars=6000, timeout=60)
    recalls = {"alone": None, "with recall by words": words}
    if model:
        recalls["with words and meaning"] = replace(words, embeddings=LocalEmbeddings(model))
    print(f"{sum(len(each['questions']) for each in conversations)} questions")
    for memory in (SlidingWindow(10), RollingSummary()):
        for name, recall in recalls.items():
            share = await measure(conversations, memory=memory, recall=recall)
            print(f"{type(memory).__name__} {name}: {share:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument(
        "--model", default="Xenova/all-MiniLM-L6-v2", help="for LocalEmbeddings; '' leaves it out"
    )
    arguments = parser.parse_args()
    with arguments.file.open(encoding="utf-8-sig") as file:
        anyio.run(main, [json.loads(line) for line in file if line.strip()], arguments.model)
