"""The text that readers have of the message that is being written."""

from langchain_core.messages import BaseMessage

from runtime import TurnContext


class ReplyText:
    def __init__(self, turn: TurnContext) -> None:
        self._turn = turn
        self._pieces: list[str] = []

    @property
    def draft(self) -> str:
        return "".join(self._pieces)

    def write(self, message: BaseMessage) -> None:
        """Pass on a message or a chunk of one."""
        if message.additional_kwargs or not isinstance(message.content, str):
            for block in message.content_blocks:
                if block["type"] == "reasoning":
                    self._turn.reasoning(block.get("reasoning", ""))
        if text := str(message.text):
            self._pieces.append(text)
            self._turn.text(text)

    async def end_message(self) -> None:
        """Set the text so far apart from what follows, unless a round of calls is open."""
        if self._pieces and all(call.state == "finished" for call in self._turn.calls):
            self._pieces = []
            await self._turn.end_message()

    def before_round(self, text: str) -> None:
        """Write the text that goes with a round's calls, if no model streamed it."""
        is_new = text and not self._pieces
        if is_new and all(each.text != text for each in self._turn.turns[-1].messages[1:]):
            self._turn.text(text)
        self._pieces = []
