name: live-soak
stages:
  hear: {uses: load_stages:hear, replicas: 2, output: text}
  answer: {uses: load_stages:answer, replicas: 2, output: text}
  say: {uses: load_stages:say, replicas: 2, output: audio}
  detect: {uses: detector, devices: cpu, replicas: 2, output: data, standalone: true}
edges:
  - {from: input, to: hear, only: [audio]}
  - {from: input, to: answer, only: [text, messages]}
  - {from: hear, to: answer}
  - {from: answer, to: say}
