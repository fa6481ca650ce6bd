"""An embedding model whose vectors a test can foresee."""

import struct

from runtime.values.model import Endpoint

TOPICS = ({"puppy", "dog", "hound"}, {"password", "secret"})


class Topics:
    """A text's vector says which topics it names. `before` may hold up or fail a call."""

    rate_limit = None

    def __init__(self, name="topics"):
        self.endpoint = Endpoint("test", name)
        self.calls = []
        self.before = None

    @property
    def texts(self):
        return [text for call in self.calls for text in call]

    async def embed(self, texts, connections):
        if self.before:
            await self.before(texts)
        self.calls.append(list(texts))
        return [struct.pack("<3f", *vector(text)) for text in texts]


def vector(text):
    named = [float(not topic.isdisjoint(text.lower().strip("?").split())) for topic in TOPICS]
    return [*named, float(not any(named))]


def user(*texts):
    return [{"role": "user", "content": text} for text in texts]


def reasons(preview):
    return {each.text: each.reason for each in preview.verdicts}
