# Pictures and a question get a streamed answer.
name: vision
stages:
  see: {uses: smolvlm_encoder, model: HuggingFaceTB/SmolVLM-256M-Instruct}
  answer:
    uses: smolvlm_language
    model: HuggingFaceTB/SmolVLM-256M-Instruct
    cpu_weights: int8
    output: text
edges:
  - {from: see, to: answer}
