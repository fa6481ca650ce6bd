"""A batch of stateless model calls under a rate limit, then CPU work in worker processes.

It runs against a scripted server. Give `OpenAIChat` your own URL and key to use a real one.
"""

from collections import Counter

import anyio

from runtime import (
    LlmCall,
    OpenAIChat,
    Prompt,
    PromptMessage,
    RateLimit,
    Role,
    llm_task,
    open_pool,
    task,
)
from runtime.testing import ScriptedServer

REVIEWS = [f"Order {n} came {'late' if n % 3 else 'early'}" for n in range(12)]


@task(runs_in="process")
def commonest_words(texts: list[str], count: int) -> list[tuple[str, int]]:
    return Counter(word for text in texts for word in text.split()).most_common(count)


async def main() -> None:
    async with ScriptedServer(delay=0.05) as server, open_pool() as pool:
        limit = RateLimit(max_in_flight=4, requests_per_minute=3000)
        model = OpenAIChat("scripted", base_url=server.base_url, api_key="none", rate_limit=limit)
        prompts = [Prompt((PromptMessage(Role.USER, review),)) for review in REVIEWS]
        calls = [LlmCall("reviews", model.render(prompt)) for prompt in prompts]

        batch = pool.submit_group(
            [llm_task(model, call, runs_in="loop") for call in calls], priority="low"
        )
        async for done in batch.progress():
            print(f"{done} of {len(calls)}")
        replies = [completion.message.text for completion in await batch.result()]

        print(await pool.run(commonest_words(replies, 5), timeout=60))


if __name__ == "__main__":  # A worker process imports this file to find its task.
    anyio.run(main)
