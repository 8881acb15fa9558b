"""How chunks travel: the codec, links, flow control and shared memory."""
