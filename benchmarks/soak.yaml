name: soak
stages:
  source: {uses: load_stages:source, replicas: 2}
  relay: {uses: load_stages:relay, replicas: 2}
  check: {uses: load_stages:check, replicas: 2, output: text}
edges:
  - {from: source, to: relay}
  - {from: relay, to: check}
