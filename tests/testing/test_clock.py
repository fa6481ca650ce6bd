import anyio
import pytest

from runtime.testing import ScriptedModel
from tests.testing.test_model import ask


@pytest.mark.trio
async def test_delays_pass_on_a_virtual_clock(autojump_clock):
    await ask(ScriptedModel([["a", "b", 1000, "c"]], delay=100, chunk_delay=10))
    assert anyio.current_time() == 1120
