# Text, sound and a large tensor with no model, for trying a client: see docs/guide/grpc.md.
name: tones
stages:
  words: {uses: tones:words, output: text}
  speak: {uses: tones:speak, output: audio}
  embed: {uses: tones:Embed, output: data}
edges:
  - {from: words, to: speak}
  - {from: words, to: embed}
