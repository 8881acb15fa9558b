name: chat
stages:
  chat:
    uses: chat
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    cpu_weights: int8
    output: text
