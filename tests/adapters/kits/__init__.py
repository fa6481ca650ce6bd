"""One module for each framework. The shared tests run on every module that is found here.

A module has one function:

    @asynccontextmanager
    async def adapted(base_url, *, tools=(), needs_approval=(), settings=None, **options)

It yields the adapter, with `options`, around an ordinary agent of the framework. The agent's
instructions are `SYSTEM`, and it calls the OpenAI-compatible server at `base_url` with no retries.
`tools` and `needs_approval` are lists of plain async functions, and the framework pauses before it
runs one of the second. `settings` may have `temperature` and `max_tokens`. On leaving, it closes
its HTTP client.
"""

import pkgutil
from importlib import import_module

import pytest

SYSTEM = "You are a helpful assistant."


@pytest.fixture(params=[module.name for module in pkgutil.iter_modules(__path__)])
def adapted(request):
    return import_module(f"{__name__}.{request.param}").adapted
