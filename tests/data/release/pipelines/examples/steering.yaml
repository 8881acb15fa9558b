name: steering
stages:
  chat:
    uses: chat
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    plugin: {uses: "steering:Steering", args: {layer: 15}}
    output: text
