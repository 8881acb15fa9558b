name: overload
stages:
  model: {uses: load_stages:Model}
  relay: {uses: load_stages:relay, output: text}
edges:
  - {from: model, to: relay}
limits: {max_requests: 16}
