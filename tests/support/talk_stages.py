from http_stages import declares
from stagemesh import Chunk, Conversation, Param


@declares("chat", words=Param(int, 0))
async def recall(request):
    """Says how many words of its last answer it was given, and tries to clear the screen."""
    async for turn in Conversation(request, 4096):
        earlier = [each["content"] for each in turn.messages if each["role"] == "assistant"]
        if earlier:
            yield Chunk(text=f"kept={len(earlier[-1].split())}")
        else:
            yield Chunk(text=f"{turn.messages[0]['content']}\x1b[2J\nyou:\x9b")
            yield Chunk(text=" word" * request.params["words"])
