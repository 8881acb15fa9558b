name: chat
stages:
  chat:
    uses: chat
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    output: text
