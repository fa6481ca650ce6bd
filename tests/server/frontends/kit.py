"""What the tests of the front ends share."""

from runtime import Agent, Approval, Tool
from runtime.testing import ScriptedModel, ToolCall

API = "/api/v1/ai-sdk"
PNG_URL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk"
    "YPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
)


class Shop:
    """An agent whose refunds need approval."""

    REFUND = ToolCall("c", "refund", '{"amount": 5}')

    def __init__(self, script, by="user"):
        self.refunds = []
        self.model = ScriptedModel(script)
        self.agent = Agent(self.model, tools=[Tool(self.refund, approval=Approval(by=by))])

    def refund(self, amount: int) -> str:
        """Pay money back."""
        self.refunds.append(amount)
        return "Refunded."
