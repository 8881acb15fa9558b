name: relay
stages:
  source: {uses: mesh_stages:source}
  middle: {uses: mesh_stages:relay}
  last: {uses: mesh_stages:relay, output: text}
edges:
  - {from: source, to: middle}
  - {from: middle, to: last}
