"""Model calls and CPU work on a Dask cluster, with the pool's limits. Needs `distributed`.

It starts a local cluster and a scripted server. Give `Client` your scheduler's address, and
`OpenAIChat` your own URL and key, to use real ones.
"""

from concurrent.futures import Executor

import anyio
from distributed import Client, LocalCluster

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

REVIEWS = [f"Order {n} came {'late' if n % 3 else 'early'}" for n in range(6)]


@task
def count_words(texts: list[str]) -> int:
    return sum(len(text.split()) for text in texts)


async def main(dask: Executor) -> None:
    async with ScriptedServer() as server, open_pool() as pool:
        limit = RateLimit(max_in_flight=2)
        model = OpenAIChat("scripted", base_url=server.base_url, api_key="none", rate_limit=limit)
        prompts = [Prompt((PromptMessage(Role.USER, review),)) for review in REVIEWS]
        calls = [llm_task(model, LlmCall("reviews", model.render(each))) for each in prompts]

        replies = [each.message.text for each in await pool.run_group(calls, executor=dask)]
        print(
            f"{len(replies)} replies, {await pool.run(count_words(replies), executor=dask)} words"
        )


if __name__ == "__main__":  # A worker process imports this file to find its task.
    with (
        LocalCluster(
            n_workers=1,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address=None,
            # Even with no dashboard, the scheduler would serve HTTP on every interface.
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):
        anyio.run(main, client.get_executor(pure=False))
