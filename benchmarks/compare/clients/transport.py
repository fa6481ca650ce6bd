"""The HTTP client of the `openai` package, through which all the frameworks call the model."""

import openai


def http_client(args):
    # That package's README advises aiohttp for concurrent use.
    if args.peer_transport == "aiohttp":
        return openai.DefaultAioHttpClient()
    return openai.DefaultAsyncHttpxClient()


def openai_client(args):
    return openai.AsyncOpenAI(base_url=args.url, api_key="unused", http_client=http_client(args))
